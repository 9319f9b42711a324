"""Check an edit by running the model before and after it, on made-up inputs."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from netwright._onnx import feeds
from netwright._onnx.distance import distance
from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session, SlowRunError
from netwright._onnx.walk import all_graphs, copy_model
from netwright.errors import GraphError

Results = Mapping[str, object]

LOOP_SECONDS = 30.0  # on made-up inputs, a loop may never end


def tolerance(*models: ir.Model) -> float:
    """Return the relative distance that another order of the same arithmetic can cause."""
    narrow = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
    for model in models:
        graph = model.graph
        values = (*graph.inputs, *graph.outputs, *graph.initializers.values())
        if not narrow.isdisjoint(v.dtype for v in values):
            return 2e-2
    return 1e-3


def seeded_session(model: ir.Model) -> Session:
    """Load a model as it is written, with random operators that draw the same in each session."""
    seed_random(copy := copy_model(model))
    loops = any(node.op_type == "Loop" for graph in all_graphs(copy) for node in graph)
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


def check_same(before: ir.Model, after: ir.Model, edit: str) -> None:
    """Refuse an edit that changes a model's outputs. Warn if the model cannot be run."""
    if not before.graph.outputs:
        return
    try:
        batch, expected = first_run(before)[2:]
    except GraphError as error:
        warnings.warn(
            f"{edit} was not checked by running the net: {str(error).rstrip('.')}. Compare its "
            "outputs on inputs of your own.",
            stacklevel=3,
        )
        return
    try:
        actual = seeded_session(after).run(batch)
    except GraphError as error:
        raise GraphError(f"the net runs now, but would not afterwards. {error}") from None
    for name, output in expected.items():
        if (apart := distance(output, actual[name])) > tolerance(before):
            raise GraphError(
                f"output {name!r} would change by {apart:.3g} (relative), since an operator "
                "computes something else there. Choose another opset."
            )
