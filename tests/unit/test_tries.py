from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.errors import ChiasmError, MismatchError
from chiasm.net.quarantine import Crashes, Quarantine
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.http.errors import RateLimitError
from chiasm_gateway.http.rate_limit import Rate
from chiasm_gateway.routing.failover import Failure, Tries
from chiasm_gateway.routing.resume_state import AnswerSoFar


def fresh():
    return Tries(3, 60, Crashes(), 0)


def response(**delta):
    return wire.GenerateResponse(choices=[wire.ChoiceDelta(token_ids=[1], **delta)])


@pytest.mark.parametrize("failure", [Failure.LOST, Failure.CRASHED])
@pytest.mark.parametrize(("gets_further", "losses"), [(False, 3), (True, 10)])
def test_a_request_is_given_up_sooner_if_it_gets_nowhere_and_so_is_its_retry_after_crashes(
    gets_further, losses, failure
):
    tries = fresh()
    with pytest.raises(ChiasmError, match=f"{losses} times"):
        for _ in range(losses):
            if gets_further:
                tries.note_progress()
            tries.note(failure, gets_further, 0)
            tries.require_another()
    with pytest.raises(ChiasmError, match="refused for") if failure is Failure.CRASHED else nullcontext():
        Tries(3, 60, tries.crashes, 0).require_another()


def test_only_a_request_that_was_taken_waits_and_refusals_do_not_prolong_that():
    tries = fresh()
    tries.note(Failure.REFUSED, False, 1)
    assert not tries.may_wait(1)
    tries.note(Failure.MISSED, False, 2)
    tries.note_progress()
    tries.note(Failure.CRASHED, True, 10)
    tries.note(Failure.REFUSED, True, 50)
    assert (tries.may_wait(69), tries.may_wait(70)) == (True, False)


def test_only_a_crash_before_a_token_confines_a_request_and_only_a_second_one_for_good():
    tries = fresh()
    tries.note(Failure.MISSED, False, 0)
    tries.note_progress()
    tries.note(Failure.CRASHED, True, 1)
    assert not tries.is_confined(1)
    tries.note(Failure.CRASHED, True, 2)
    assert (tries.is_confined(61), tries.is_confined(62)) == (True, False)
    tries.note(Failure.CRASHED, True, 70)
    assert tries.is_confined(1000)
    tries.note_progress()
    assert not tries.is_confined(70)


def test_the_quarantine_forgets_after_ten_minutes():
    quarantine = Quarantine()
    quarantine.put("request", Crashes(2), 100)
    assert [quarantine.get("request", now).losses for now in (699, 700)] == [2, 0]


def test_an_answer_is_whole_once_every_choice_has_ended():
    answer = AnswerSoFar()
    for index, is_whole in enumerate([False, True]):
        answer.add(response(index=index, finish_reason=wire.FINISH_REASON_STOP))
        assert answer.is_whole(wire.GenerateRequest(n=2)) == is_whole


def test_a_decoder_that_cannot_resume_is_never_believed():
    first, answer = response(), AnswerSoFar()
    first.start.system_fingerprint = "same"
    answer.add(first)
    with pytest.raises(MismatchError):
        answer.require_continuation(first)


@given(st.integers(1, 20), st.lists(st.floats(0, 5), max_size=80))
def test_a_key_never_beats_its_rate_and_is_let_in_when_it_was_told(per_minute, gaps):
    rate, now, taken, promised = Rate(per_minute, "requests"), 0, 0, float("inf")
    for gap in gaps:
        now += gap
        try:
            rate.require_one(b"", now)
        except RateLimitError as error:
            assert now < promised
            promised = now + error.seconds + 1e-6
        else:
            rate.spend(b"", 1, now)
            taken, promised = taken + 1, float("inf")
        assert taken <= per_minute * (1 + now / 60) + 1e-6
