"""Several handles of one run, as the ranks of a distributed job have."""

import uuid

import pytest
from support import config, play, result_of

import seedsched
from seedsched.evaluation.results import Evaluation, Played


@pytest.fixture
def ranks(client):
    name = uuid.uuid4().hex
    yield [client.open_run(name, config()) for _ in range(2)]
    client.delete_run(name)


def test_a_round_that_is_named_ends_once(backend):
    run = backend.open(config())
    worker = run.worker(0)
    for round in range(3):
        assignment = worker.next_level()
        worker.report(assignment, **result_of(assignment))
        first, again = (run.advance(round=round, episodes=True) for _ in range(2))
        assert first == again
        assert (first.round, len(first.episodes), run.round) == (round + 1, 1, round + 1)
    assert run.advance(round=0).round == run.round == 3


def test_a_round_that_has_not_started_cannot_be_ended(backend):
    run = backend.open(config(strategy="uniform"))
    for _ in range(3):
        run.advance()
    with pytest.raises(seedsched.InvalidArgumentError, match="only in round 3"):
        run.advance(round=4)


def test_ranks_that_name_no_round_are_warned(ranks):
    for run in ranks:
        run.advance()
    with pytest.warns(seedsched.SeedschedWarning, match=r"advance\(round="):
        ranks[0].advance()


def test_every_rank_may_load_the_runs_state(ranks):
    workers = [run.worker(number, 2) for number, run in enumerate(ranks)]
    play(ranks[0], workers, rounds=2)
    states = [worker.state_dict() for worker in workers]
    saved = ranks[0].state_dict()
    expected = play(ranks[0], workers, rounds=2)

    for run, worker, state in zip(ranks, workers, states, strict=True):
        run.load_state_dict(saved)
        worker.load_state_dict(state)

    assert play(ranks[1], workers, rounds=2) == expected


def test_ranks_may_save_before_and_after_one_of_them_logs(ranks, tmp_path):
    pytest.importorskip("tensorboardX")
    with seedsched.RunLog(tmp_path, ranks[0]) as log:
        ranks[1].advance(round=0)
        early = ranks[1].state_dict()
        log.advance(round=0, env_steps=10)
        late = ranks[0].state_dict()
        ranks[1].load_state_dict(early)
        ranks[0].load_state_dict(late)
        log.advance(round=1, new_steps=10)
    rows = (tmp_path / "progress.csv").read_text().splitlines()[1:]
    assert [row.split(",")[:2] for row in rows] == [["1", "10"], ["2", "20"]]
    assert ranks[1].round == 2


def test_a_rank_that_loads_after_the_others_went_on_is_fenced(ranks):
    saved = ranks[0].state_dict()
    ranks[0].load_state_dict(saved)
    ranks[0].advance()
    with pytest.raises(seedsched.FencedError):
        ranks[1].load_state_dict(saved)
    assert ranks[0].round == 1


def test_steps_that_come_after_an_evaluation_has_written_their_round_are_refused(ranks, tmp_path):
    pytest.importorskip("tensorboardX")
    pytest.importorskip("scipy")
    workers = [run.worker(number) for number, run in enumerate(ranks)]
    held_out = [Played(0, ranks[0].config.held_out(1)[0], 1.0, 5, None)]
    with seedsched.RunLog(tmp_path, ranks[0]) as log:
        play(ranks[1], workers, rounds=1)
        log.evaluation(Evaluation.of(held_out, ranks[0].config.level_set()))
        with pytest.raises(seedsched.InvalidArgumentError, match=r"before log\.evaluation"):
            log.advance(new_steps=1000, round=0)
