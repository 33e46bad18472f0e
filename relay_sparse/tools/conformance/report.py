"""The result of a conformance check, as text, JSON or JUnit XML."""

from dataclasses import asdict, dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from ...frontends.model import Subgraph
from ...runtime.text import printable
from .compare import Comparison

BLANK = "LiteRT's outputs are all zero, constant or not finite"


@dataclass(frozen=True)
class Divergence:
    """The first tensor, in the order of the operators, that differs from LiteRT's."""

    tensor_index: int
    tensor_name: str
    operator_index: int
    opcode: str
    detail: str
    # Set if the tensor is right when its operator runs alone: the operators fused with it.
    fused: str | None = None

    @classmethod
    def at(cls, subgraph: Subgraph, index: int, detail: str) -> "Divergence":
        writer = next(operator for operator in subgraph.operators if index in operator.outputs)
        return cls(index, subgraph.tensors[index].name, writer.index, writer.opcode, detail)

    def __str__(self) -> str:
        fused = f", only when fused as {self.fused}" if self.fused else ""
        return (
            f"first divergence: tensor {self.tensor_index} {self.tensor_name!r} from operator "
            f"{self.operator_index} ({self.opcode}){fused}: {self.detail}"
        )


@dataclass(frozen=True)
class ModelResult:
    """The status "error" means that there was nothing to compare; `error` says why.

    `notes` say which inputs were added, and why an output was allowed more than the tolerance.
    """

    model: str
    status: Literal["passed", "mismatch", "error"]
    outputs: tuple[Comparison, ...] = ()
    divergence: Divergence | None = None
    error: str | None = None
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def is_blank(self) -> bool:
        return (self.error or "").startswith(BLANK)

    def problems(self) -> list[str]:
        wrong = [f"output {c.name!r}: {c.detail}" for c in self.outputs if not c.matches]
        return [printable(line) for line in (self.divergence, *wrong, self.error) if line]

    def __str__(self) -> str:
        title = f"{self.status}: {printable(self.model)}"
        return "\n  ".join([title, *self.problems(), *map(printable, self.notes)])


@dataclass(frozen=True)
class Report:
    """True if every model passed."""

    results: tuple[ModelResult, ...]

    @property
    def passed(self) -> bool:
        return self.count("passed") == len(self.results)

    def __bool__(self) -> bool:
        return self.passed

    def count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)

    def summary(self) -> str:
        return f"{self.count('passed')} of {len(self.results)} match LiteRT"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), self.summary()])

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def junit_xml(self) -> str:
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            suites,
            "testsuite",
            name="relay-sparse check",
            tests=str(len(self.results)),
            failures=str(self.count("mismatch")),
            errors=str(self.count("error")),
            time=f"{sum(result.seconds for result in self.results):.3f}",
        )
        for result in self.results:
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname="litert",
                name=printable(result.model),
                time=f"{result.seconds:.3f}",
            )
            if result.status != "passed":
                tag = "failure" if result.status == "mismatch" else "error"
                problems = result.problems()
                ElementTree.SubElement(case, tag, message=problems[0]).text = "\n".join(problems)
        ElementTree.indent(suites)
        return ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True).decode()
