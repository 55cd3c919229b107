from hypothesis import given
from hypothesis import strategies as st

from spmd.distributed.tree import FAN_OUT, TreeNode
from spmd.executor.routes import Routes
from spmd.parallel.plan import Plan, Stage


def reached(routes, rank, kind):
    for child in getattr(routes[rank], kind):
        assert routes[child].source == rank
        yield child
        yield from reached(routes, child, kind)


@given(st.integers(1, 300))
def test_a_tree_keeps_the_ranks_in_order(count):
    def walk(rank):
        children = TreeNode.of(rank, range(count)).children
        assert len(children) <= FAN_OUT
        return [rank, *(each for child in children for each in walk(child))]

    assert walk(0) == list(range(count))


@given(st.lists(st.sampled_from([None, 0, 1, 2]), min_size=1, max_size=60).filter(any))
def test_commands_reach_their_ranks_once_and_never_wait_for_a_later_stage(stage_of):
    members = [tuple(n for n, own in enumerate(stage_of) if own == stage) for stage in range(3)]
    plan = Plan(tuple(Stage(0, 0, ranks, (1,) * len(ranks)) for ranks in members if ranks))
    replica, head = range(len(stage_of)), plan.stages[-1].ranks
    routes = [Routes.of(rank, replica, plan, head) for rank in replica]
    assert sorted(reached(routes, 0, "everything_else")) == list(replica[1:])
    assert list(reached(routes, 0, "steps")) == [rank for rank in plan.ranks if rank]
    assert {0, *reached(routes, 0, "drafts")} >= set(head)
    for rank in plan.ranks:
        if source := routes[rank].source:
            assert stage_of[source] <= stage_of[rank]
