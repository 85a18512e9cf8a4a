"""When a request may fail over to another decoder, and what it resumes from."""

from contextlib import nullcontext

import pytest

from chiasm.errors import ChiasmError, MismatchError
from chiasm.net.quarantine import Crashes, Quarantine
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.routing.failover import FailoverState, Failure
from chiasm_gateway.routing.resume_state import ResumeState


def fresh():
    return FailoverState(3, 60, Crashes(), 0)


def response(**delta):
    return wire.GenerateResponse(choices=[wire.ChoiceDelta(token_ids=[1], **delta)])


@pytest.mark.parametrize("failure", [Failure.LOST, Failure.CRASHED])
@pytest.mark.parametrize(("makes_progress", "losses"), [(False, 3), (True, 10)])
def test_a_request_fails_sooner_without_progress_and_its_retry_is_refused_after_crashes(
    makes_progress, losses, failure
):
    failover = fresh()
    with pytest.raises(ChiasmError, match=f"{losses} times"):
        for _ in range(losses):
            if makes_progress:
                failover.record_progress()
            failover.record_failure(failure, makes_progress, 0)
            failover.require_tries_left()
    with pytest.raises(ChiasmError, match="refused for") if failure is Failure.CRASHED else nullcontext():
        FailoverState(3, 60, failover.crashes, 0).require_tries_left()


def test_a_refused_new_request_does_not_wait_and_refusals_do_not_extend_a_deadline():
    failover = fresh()
    failover.record_failure(Failure.REFUSED, False, 1)
    assert not failover.may_wait(1)
    failover.record_failure(Failure.MISSED, False, 2)
    failover.record_progress()
    failover.record_failure(Failure.CRASHED, True, 10)
    failover.record_failure(Failure.REFUSED, True, 50)
    assert (failover.may_wait(69), failover.may_wait(70)) == (True, False)


def test_a_crash_before_a_token_requires_a_restarted_decoder_until_the_timeout_and_a_second_crash_for_good():
    failover = fresh()
    failover.record_failure(Failure.MISSED, False, 0)
    failover.record_progress()
    failover.record_failure(Failure.CRASHED, True, 1)
    assert not failover.needs_restarted_decoder(1)
    failover.record_failure(Failure.CRASHED, True, 2)
    assert (failover.needs_restarted_decoder(61), failover.needs_restarted_decoder(62)) == (True, False)
    failover.record_failure(Failure.CRASHED, True, 70)
    assert failover.needs_restarted_decoder(1000)
    failover.record_progress()
    assert not failover.needs_restarted_decoder(70)


def test_the_quarantine_forgets_after_ten_minutes():
    quarantine = Quarantine()
    quarantine.put("request", Crashes(2), 100)
    assert [quarantine.get("request", now).losses for now in (699, 700)] == [2, 0]


def test_a_generation_is_complete_once_every_choice_has_finished():
    state = ResumeState()
    for index, is_complete in enumerate([False, True]):
        state.add(response(index=index, finish_reason=wire.FINISH_REASON_STOP))
        assert state.is_complete(wire.GenerateRequest(n=2)) == is_complete


def test_a_decoder_that_cannot_resume_is_detected():
    first, state = response(), ResumeState()
    first.start.system_fingerprint = "same"
    state.add(first)
    with pytest.raises(MismatchError):
        state.require_continuation(first)
