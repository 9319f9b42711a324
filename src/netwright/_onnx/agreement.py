"""Look for a fault in an edit by running the model before and after it, on made-up inputs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from netwright._onnx import feeds
from netwright._onnx.distance import distance
from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session, SlowRunError
from netwright._onnx.walk import all_nodes, copy_model
from netwright.errors import GraphError

Results = Mapping[str, object]

LOOP_SECONDS = 30.0  # on made-up inputs, a loop may never end


def tolerance(model: ir.Model) -> float:
    """Return the relative distance that another order of the same arithmetic can cause."""
    graph = model.graph
    dtypes = {v.dtype for v in (*graph.inputs, *graph.outputs, *graph.initializers.values())}
    return 2e-2 if dtypes & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} else 1e-3


def seeded_session(model: ir.Model) -> Session:
    """Load a model as it is written, with random operators that draw the same in each session."""
    copy = copy_model(model)
    seed_random(copy)
    loops = any(node.op_type == "Loop" for node in all_nodes(copy))
    return Session(copy, optimise=False, patience=LOOP_SECONDS if loops else None)


class Trial(NamedTuple):
    """Made-up inputs that a model runs on, how they were made, and its outputs."""

    session: Session
    recipe: feeds.Recipe
    batch: feeds.Batch
    results: Results


def first_run(model: ir.Model) -> Trial:
    """Run a model on the first made-up inputs that it accepts, or raise why it accepts none."""
    session = seeded_session(model)
    failure = GraphError("its inputs cannot be made up, since not all are tensors of known rank")
    for number, (recipe, batch) in enumerate(feeds.made_up(model)):
        try:
            return Trial(session, recipe, batch, session.run(batch))
        except SlowRunError:
            raise
        except GraphError as error:
            failure = failure if number else error
    raise failure


def check_loads(
    after: ir.Model, *before: ir.Model, test: Callable[[ir.Model], object] = Session
) -> None:
    """Refuse a model that ONNX Runtime does not load, or that fails a test, if its parts pass."""
    try:
        test(after)
    except GraphError as error:
        try:
            for model in before:
                test(model)
        except GraphError:
            return
        raise GraphError(f"the net works now, but would not afterwards. {error}") from None


def check_same(before: ir.Model, after: ir.Model) -> None:
    """Refuse an edit that made-up inputs show to be wrong. They cannot show that it is right."""
    check_loads(after, before)
    try:
        trial = first_run(before)
    except GraphError:
        return
    try:
        actual = seeded_session(after).run(trial.batch)
    except GraphError as error:
        raise GraphError(f"the net runs now, but would not afterwards. {error}") from None
    for name, output in trial.results.items():
        if (apart := distance(output, actual[name])) > tolerance(before):
            raise GraphError(f"output {name!r} would change by {apart:.3g} (relative).")
