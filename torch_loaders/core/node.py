"""What every node has, indexed or stream. A node is an immutable recipe: it holds no position."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar, overload

from typing_extensions import Self

from .counts import Counts, Listener
from .cuts import SOME_ROWS
from .errors import StateError
from .role import Role

T = TypeVar("T")


class lazy(Generic[T]):
    """An attribute computed on first use, and left out of copies and pickles: open files, maps, plans.

    Unlike `functools.cached_property` it takes no lock, which a fork could inherit while it is held.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self.compute.__name__, self.compute(instance))


class Recipe:
    """An object whose `lazy` attributes stay behind when it is copied or sent to a worker."""

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {name: value for name, value in vars(self).items() if not isinstance(getattr(kind, name, None), lazy)}

    def replaced(self, **attributes: Any) -> Self:
        clone = copy.copy(self)
        vars(clone).update(attributes)
        return clone


@dataclasses.dataclass(frozen=True)
class Traits:
    """What is known of a node without opening any data. Compositions are checked against it."""

    endless: bool = False
    tail: str | None = None  # the tail of the `shard` upstream, if there is one
    shuffled: bool = False  # the order changes with the epoch
    random: bool = False  # the order or the rows change with the epoch
    same_rows: bool = True  # every epoch holds the same rows, in whatever order
    batched: bool = False
    rows_per_item: int = 1
    sources: int = 1  # how many sources of a mix share each plan
    known_lengths: bool = True  # false after `tokenize` or a user's map, until a cache
    user_code: bool = False  # reading runs a user's function
    on_device: bool = False  # reading moves arrays to an accelerator or into JAX, which a worker process must not do
    sized: bool = False  # `row_bytes` knows the size of some rows
    blank: bool = False  # the rows are those of a pipeline stage that reads no data
    random_stages: int = 0  # keeps two random maps with one seed independent
    epochs: int = 1  # how many epochs of the source one pass uses
    drops: str = ""  # says which stage dropped columns, for the error when one is asked for

    def but(self, **changes: Any) -> Traits:
        return dataclasses.replace(self, **changes)


def merged_traits(nodes: Iterable[Node]) -> Traits:
    """The traits of a node whose rows come from all of `nodes`."""
    each = [node.traits for node in nodes]
    merged = {
        field.name: max(getattr(traits, field.name) for traits in each)
        for field in dataclasses.fields(Traits)
        if field.name != "tail"
    }
    return Traits(**merged).but(
        tail=next((traits.tail for traits in each if traits.tail), None),
        same_rows=all(traits.same_rows for traits in each),
        known_lengths=all(traits.known_lengths for traits in each),
    )


class Step(Recipe):
    """How a node or a stage describes itself: to people, to saved states and to cache keys."""

    reshapes: Collection[str] = ()  # what it does to rows: any of "joined", "cut", "padded" and "moved" (along a row)
    keeps_columns = False  # it adds, drops and renames no column

    @property
    def is_ours(self) -> bool:
        return type(self).__module__.startswith("torch_loaders.")

    @property
    def runs_user_code(self) -> bool:
        """Whether this step itself does. `traits.user_code` also counts the steps before it."""
        return not self.is_ours

    @property
    def makes_images(self) -> bool:
        """After such a step, an array with three axes is taken for an image, whatever made or named it."""
        return False

    def decoder(self) -> Any:
        """For a step that tokenizes, the stage that can turn its ids back into text."""
        return None

    def spec(self) -> str:
        """The step and its arguments, as states and cache keys store them. Rewording it orphans what users stored."""
        return f"{type(self).__name__}()"

    def label(self) -> str:
        """The step as the user wrote it, for people only. Opens no data."""
        return self.spec()

    def key(self) -> Any:
        """All that this step's output depends on besides its input, functions included. Cache keys hash it."""
        if self.is_ours:
            return self.spec()
        return {name: value for name, value in self.__getstate__().items() if name not in ("child", "traits")}

    def full_key(self) -> Any:
        """`key`, and for someone else's class also its code, so that editing the class builds the cache again."""
        return self.key() if self.is_ours else (type(self), self.key())


class Node(Step):
    """One step of a pipe. It never changes once it is built, but for facts that it looks up once and remembers."""

    traits = Traits()
    stored_as = ""  # the name under which cache keys know the class, whatever it is called now
    paths: Sequence[str] = ()  # where a source reads, as the user gave it
    stores_rows = False  # the steps before it have run already, and do not run when it is read
    state_advice = ""  # follows the error when a state differs in this step
    keeps_positions = False  # a position in the child is the same position here
    by_row = False  # it treats each row of its child alike wherever that stands, so a build may divide the child
    picks_by_number = False  # which rows it gives or pairs rests on their numbers, which a change of the files moves
    has_portions = False  # a source that defines `portions` and `for_portion`
    piece: Any = None  # the part of its one file that a source reads, if not all
    child: Any = None  # the node that this one reads, if it reads exactly one

    # Facts for those who look at a pipe. The defaults suit any step.
    keeps_items = False  # it hands on its child's items untouched and in order, as `take` and `repeat` do
    reads_once = False  # it may be a source that cannot be read twice, so it is sampled only where that is a must
    makes_rows = False  # its rows are new ones, any number for each that it reads
    replaces_rows = False  # a row that fails gives way to another
    rows_in_batch = 0  # the size given to `batch`
    ramp: Sequence[tuple[int, int]] = ()  # the sizes given to `batch`, if they change; `rows_in_batch` is the largest
    drops_short_batch = False
    rows_before_first = 0  # how many rows it reads before it gives one
    wants_close_marks = False  # a later step marks a row in the chunk in which it begins, and in no earlier one
    rows_together: int | None = None  # it makes its rows so many at a time
    fetches_ahead = False  # planning rows starts their download
    prepared_in = ""  # the attribute that holds its list of files or its plan, once that is made
    runs_child_in_workers = False
    input_names: Sequence[str] = ()  # of its children, if the user named them
    mixture: Sequence[tuple[int, Mapping[str, Any]]] = ()  # each input's share of the rows, from a row on

    def __init_subclass__(cls, stored_as: str = "") -> None:
        super().__init_subclass__()
        cls.stored_as = stored_as or cls.stored_as

    @property
    def children(self) -> tuple[Node, ...]:
        return () if self.child is None else (self.child,)

    def walk(self) -> Iterator[Node]:
        """Every node of the tree, sources first."""
        for child in self.children:
            yield from child.walk()
        yield self

    def running(self) -> Iterator[Node]:
        """The nodes that run when this one is read, sources first: nothing behind a cache does."""
        for child in () if self.stores_rows else self.children:
            yield from child.running()
        yield self

    def with_children(self, change: Callable[[Any], Node]) -> Self:
        """This step over `change(child)` for each child. It is the only way to rewrite a tree.

        If no child changes, the result is this very node, with all that it has computed.
        """
        children = tuple(map(change, self.children))
        return self if all(map(operator.is_, children, self.children)) else self.over(*children)

    def over(self, *children: Any) -> Self:
        """A copy that reads `children`, which give the same kind of rows as its own."""
        return self.replaced(child=children[0])

    def current(self, relist: bool) -> Self:
        """The tree for a pass that begins now: with this rank's shard and, if `relist`, the files that are there."""
        node = self.with_children(lambda child: child.current(relist)) if relist or self.traits.tail else self
        is_endless = all(child.traits.endless for child in self.children)  # then numbers only count steps
        if node is self or not (relist and self.picks_by_number) or self.traits.tail or is_endless:
            return node
        old, new = ([file.path for step in each.running() for file in step.source_files()] for each in (self, node))
        if new[: len(old)] == old:
            return node
        warnings.warn(
            f"files were added, moved or removed, which would give {self.label()} other rows, so it keeps the files "
            "that it first saw. Build the pipe again to read the new ones, and hold rows out with split_by()",
            stacklevel=2,
        )
        return self.current(False)

    def for_pass(self, resources: contextlib.ExitStack) -> Self:
        """The tree that one pass reads. A step with workers gives a copy that has them until `resources` is closed."""
        return self if self.stores_rows else self.with_children(lambda child: child.for_pass(resources))

    def counters(self) -> Sequence[Counts]:
        """Where this step itself counts what it drops, cuts or repairs."""
        return [counts] if isinstance(counts := vars(self).get("counts"), Counts) else []

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> Self:
        """This step without its hold on the pipe's counts. A source tells `listener` what it skips or repairs."""
        return self.replaced(counts=Counts()) if self.counters() else self

    def shard_lane(self) -> Any:
        """For a `shard`, the `Lane` that it takes."""
        return None

    def first_row_bytes(self) -> int:
        """About what a source reads for its first rows, if that can be much."""
        return 0

    def declared(self, name: str, guess: bool) -> Role | None:
        """The role that a step gave column `name`, or found it to have. Only with `guess` may this read rows."""
        return next(filter(None, (child.declared(name, guess) for child in self.children)), None)

    def column_names(self) -> Collection[str] | None:
        """All columns that any row may have, if that is known without reading rows."""
        each = [child.column_names() for child in self.children] if self.keeps_columns else [None]
        return None if None in each else list({name: None for names in each for name in names or ()})

    def is_known_to_have(self, name: str) -> bool:
        """Whether some row has this column, by what this step or an earlier one knows without reading rows."""
        names = self.column_names()
        return any(child.is_known_to_have(name) for child in self.children) if names is None else name in names

    def for_sample(self) -> Node:
        """A node with the same kind of rows, to look at a few: alike on all ranks, and of no effect on any pass."""
        return self if self.stores_rows else self.with_children(lambda child: child.for_sample())

    @property
    def pad_id(self) -> int | None:
        """The pad id of the tokenizer upstream, if there is one."""
        return next((child.pad_id for child in self.children if child.pad_id is not None), None)

    @property
    def is_prepared(self) -> bool:
        """False while this step has yet to list or open its files, or to make a plan from its child's rows."""
        return not self.prepared_in or vars(self).get(self.prepared_in) is not None

    def is_built(self) -> bool:
        """False for a cache that may have to be built."""
        return True

    def prepare(self) -> None:
        """Do slow one-time work now, so that threads and worker processes find it done."""
        for child in self.children:
            child.prepare()

    def close(self) -> None:
        """Let go of mapped files and downloads. A pass that is under way opens them again."""
        for child in self.children:
            child.close()

    def order(self) -> str | None:
        """What this step adds to the identity of the data and its order, or None. Saved states hold this text."""
        return self.spec() if self.is_ours else self.label()

    def signature(self) -> list[Any]:
        """The identity of the data and the order of this node's rows, as JSON. Paths and code are no part of it."""
        own = self.order()
        return [*(self.child.signature() if self.child else []), *([own] if own else [])]

    def resume_signature(self) -> list[Any]:
        """What must be unchanged for a saved position to hold."""
        return self.child.resume_signature() if self.keeps_positions else self.signature()

    def check_signature(self, saved: list[Any]) -> None:
        """Raise `StateError` unless a position saved with that signature holds here."""
        own = self.resume_signature()
        are_mixes = all(each and isinstance(each[0], dict) for each in (saved, own))
        if are_mixes and (shared := sorted(saved[0].keys() & own[0].keys())):  # the sources may come and go
            saved, own = ([*({name: each[0][name]} for name in shared), *each[1:]] for each in (saved, own))
        if saved != own:
            theirs = [str(step) for step in saved if step not in own] or [" -> ".join(map(str, saved))]
            ours = [str(step) for step in own if step not in saved] or [" -> ".join(map(str, own))]
            advising = (step for step in self.walk() if step.state_advice and str(step.order()) in ours)
            advice = next((f"; {step.state_advice}" for step in advising), "")
            raise StateError(
                "the state comes from other data or another order: "
                f"it was saved with {' and '.join(theirs)}, but this pipe has {' and '.join(ours)}{advice}"
            )

    def source_files(self) -> Sequence[Any]:
        """The `SourceFile`s that this step itself reads. Those in its `key` must be among them."""
        return ()

    def partitions(self) -> list[Node]:
        """Nodes whose rows, one after another, are this node's. The cache builds and keys each by itself."""
        return [self]

    def pieces(self, rows: int | None) -> list[Node]:
        """A partition, divided further where its source can: a large file, or an indexed source into `rows` rows.

        Each piece has a key of its own, and the lines of the whole. The cuts never depend on the machine.
        """
        if rows is None and (self.runs_user_code or self.decoder()):  # else the rows are too cheap to be worth cutting
            rows = SOME_ROWS
        pieces = self.child.pieces(rows) if self.by_row or self.rows_together else []
        return [self] if pieces in ([], [self.child]) else [self.replaced(child=piece) for piece in pieces]

    def portions(self) -> Iterator[Any]:
        """This source's data, as raw as can be and about a megabyte at a time, to be sent to other processes."""
        raise NotImplementedError

    def for_portion(self, portion: Any) -> Node:
        """This source with the rows of one portion alone."""
        raise NotImplementedError

    def source_bytes(self) -> int:
        """How much of its files this step itself reads."""
        return sum(file.size for file in self.source_files())


def all_counters(node: Node) -> list[Counts]:
    """The counters of a whole tree, each once, in an order that a copy in another process shares."""
    return list({id(counts): counts for step in node.walk() for counts in step.counters()}.values())


def rows_together_in(steps: Iterable[Node]) -> int:
    """The fewest rows that are whole batches to all these steps."""
    return math.lcm(*(step.rows_together or 1 for step in steps))


def reshaped(node: Node) -> set[str]:
    """All that the steps up to `node` have done to its rows: see `Step.reshapes`."""
    return {kind for step in node.walk() for kind in step.reshapes}


def has_images(node: Node) -> bool:
    """Whether a step up to `node` has made images: see `Step.makes_images`."""
    return any(step.makes_images for step in node.walk())


class Combined(Node):
    """A step with several inputs."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = tuple(inputs)
        self.traits = merged_traits(inputs)

    @property
    def children(self) -> tuple[Node, ...]:
        return self.inputs

    def signature(self) -> list[Any]:
        return [[node.signature() for node in self.inputs], self.order()]

    def over(self, *children: Any) -> Self:
        return self.replaced(inputs=children)
