"""A factory serves one thread at a time, and says so."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ranks import run_ranks
from tests.test_ranks_in_trouble import BATCH, WEIGHTS, build, is_right


def intruder_during_a_call():
    factory, moe = build()
    run, errors, other = moe.executor.run, [], ThreadPoolExecutor(1)
    intrusions = [lambda: moe(*BATCH), lambda: factory.step(5).__enter__(), lambda: factory.create(WEIGHTS)]
    intrusions += [factory.drain, factory.warmup, factory.close]

    def interrupted(*args):
        errors.extend(other.submit(each).exception() for each in intrusions)
        run(*args)

    moe.executor.run = interrupted
    assert is_right(moe(*BATCH))
    with factory.step(5):
        assert is_right(moe(*BATCH))
    assert errors and all("while another thread was inside a call" in str(error) for error in errors)
    factory.close()


def taking_turns():
    factory, moe = build()
    other = ThreadPoolExecutor(1)
    assert is_right(other.submit(moe, *BATCH).result())
    with factory.step(5):
        assert is_right(other.submit(moe, *BATCH).result())
        assert "in this thread or another" in str(other.submit(factory.step(5).__enter__).exception())
        assert is_right(moe(*BATCH))
    other.submit(factory.close).result()


@pytest.mark.parametrize("scenario", [intruder_during_a_call, taking_turns])
def test_a_second_thread_is_refused_only_while_the_first_is_inside_and_harms_nothing(scenario):
    run_ranks(2, scenario)
