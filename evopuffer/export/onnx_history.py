"""A frame stack and held actions as ONNX nodes. They compute what networks/history.py does, on the same state."""

import numpy as np

from evopuffer.export.onnx_graph import Graph
from evopuffer.networks.history import History


class HistoryGraph:
    """A condition is a float of 0 or 1 here, since some runtimes take no tensors of bools."""

    def __init__(self, graph: Graph, history: History, observation: str) -> None:
        self._graph, self._history, self._observation = graph, history, observation
        self.state_size = history.state_size
        self._state = graph.input("memory", np.float32, [history.state_size])
        self._phase = graph.columns(self._state, 0, 1)
        has_begun, self._frames = graph.op("Min", self._phase, 1), []
        for start in range(history.frames_start, history.state_size, history.frame_size):
            middle = start + history.observation_size
            earlier = self._either(has_begun, graph.columns(self._state, start, middle), observation)
            self._frames.append((earlier, graph.columns(self._state, middle, start + history.frame_size)))
        self._holds = graph.op(
            "Mul", has_begun, graph.op("Min", graph.op("Sub", history.action_repeat, self._phase), 1)
        )

    def features(self) -> str:
        parts = []
        for earlier, action in self._frames:
            parts += [self._graph.op("Sub", self._observation, earlier), action]
        return self._graph.joined([*parts, self._observation])

    def step(self, chosen: str) -> tuple[str, str]:
        """Return the raw action to take, and the next state."""
        graph, history = self._graph, self._history
        frames = (
            [(self._observation, self._encoded(chosen)), *self._frames][: len(self._frames)] if self._frames else []
        )
        decided = graph.joined([chosen, *(part for frame in frames for part in frame)])
        rest = self._either(self._holds, graph.columns(self._state, 1, history.state_size), decided)
        phase = graph.op("Add", graph.op("Mul", self._holds, self._phase), 1)
        return graph.columns(rest, 0, history.head.action_size), graph.joined([phase, rest])

    def _encoded(self, actions: str) -> str:
        graph, head, parts = self._graph, self._history.head, []
        for column, count in enumerate(head.choices):
            distances = graph.op("Sub", graph.columns(actions, column, column + 1), np.arange(count, dtype=np.float32))
            parts.append(graph.op("Relu", graph.op("Sub", 1, graph.op("Abs", distances))))
        if head.dimensions:
            samples = graph.columns(actions, len(head.choices), head.action_size)
            parts.append(graph.op("Min", graph.op("Max", samples, head.limits[0]), head.limits[1]))
        return graph.joined(parts)

    def _either(self, condition: str, if_true: str, if_false: str) -> str:
        op = self._graph.op
        return op("Add", op("Mul", condition, if_true), op("Mul", op("Sub", 1, condition), if_false))
