import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.errors import ChiasmError, MismatchError, UnavailableError
from chiasm.rpc import STOPPING, UNREACHABLE
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.failures import RateLimitError
from chiasm_gateway.rates import Rate
from chiasm_gateway.tries import Tries

LOST = UnavailableError("", code=UNREACHABLE)


def receive(tries, **delta):
    tries.received += wire.GenerateResponse(choices=[wire.ChoiceDelta(token_ids=[1], **delta)]).SerializeToString()


@pytest.mark.parametrize(("gets_further", "losses"), [(False, 3), (True, 10)])
def test_a_request_is_given_up_sooner_if_it_gets_nowhere(gets_further, losses):
    tries = Tries(wire.GenerateRequest(), 3, 60)
    with pytest.raises(ChiasmError, match=f"{losses} times"):
        for _ in range(losses):
            if gets_further:
                receive(tries)
            tries.note(LOST, 0)


def test_only_a_request_that_was_taken_waits_and_refusals_do_not_prolong_that():
    tries = Tries(wire.GenerateRequest(), 3, 60)
    tries.note(UnavailableError("Full"), 1)
    assert not tries.may_wait(1)
    tries.note(UnavailableError("", code=STOPPING), 2)
    receive(tries)
    tries.note(LOST, 10)
    tries.note(UnavailableError("Full"), 50)
    assert (tries.may_wait(69), tries.may_wait(70)) == (True, False)


def test_an_answer_is_whole_once_every_choice_has_ended():
    tries = Tries(wire.GenerateRequest(n=2), 3, 60)
    for index, has_more in enumerate([True, False]):
        receive(tries, index=index, finish_reason=wire.FINISH_REASON_STOP)
        assert tries.prepare_next() == has_more


def test_a_decoder_that_cannot_resume_is_never_believed():
    start = wire.Start(system_fingerprint="same")
    tries = Tries(wire.GenerateRequest(so_far=wire.GenerateResponse(start=start)), 3, 60)
    with pytest.raises(MismatchError):
        tries.require_continuation(wire.GenerateResponse(start=start))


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
