"""`save`: a pipe's rows as a folder that needs no source files, and can be moved or put in a bucket."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

from ..core.errors import DataError, LoaderError
from ..core.node import Node, all_counters, has_images, reshaped
from ..distributed.launcher import Launch
from ..transforms.rules import check_finite, unsharded
from ..transforms.tokens.pad import pad_id_of
from .append import Appending
from .build import MOST_THREADS, CannotUndo, InOrder, PartMaker, PartTask, Workers, run_all, step_labels, stored_counts
from .keys import hash_texts
from .layout import Record
from .node import Cache, caches_of
from .save_plan import Input, SavePlan, files_of, finished_parts, read_by
from .save_ranks import Team
from .saved_check import Made, Verdict, check_saved
from .saved_folder import MANIFEST, SavedFolder, part_name, receipt_name
from .saved_sources import Contents, needs_hash, source_of
from .watch import Watch

logger = logging.getLogger("torch_loaders")

Manifest = dict[str, Any]

_AFRESH = "To start afresh, end the pipe in cache(version=...) with a new value"


class Saving:
    """One save. The manifest is written last, so the folder has its old rows, or all the new, or is no saved folder."""

    def __init__(
        self, node: Node, folder: SavedFolder, workers: Workers, *, epoch: int, overwrite: bool, append: bool
    ) -> None:
        check_finite(node, "save()")
        unsharded(node, "save()")
        if overwrite and append:
            raise ValueError("overwrite replaces the saved rows and append keeps them: pass one of the two")
        self.node, self.folder, self.workers = node, folder, workers
        self.epoch, self.overwrite, self.append = epoch, overwrite, append
        # A last cache() changes no row, so the steps before it can run where the cache folder is not.
        self.steps, self.version = node, None
        while isinstance(self.steps, Cache):
            self.version = self.steps.version if self.version is None else (self.version, self.steps.version)
            self.steps = self.steps.child.current(relist=append or self.steps.manifest is None)
        self.contents = Contents(workers.executor)
        self.team: Team | None = None
        self.in_order = False

    def run(self, launch: Launch | None = None) -> Manifest | None:
        """With `launch`, every rank must call this, and only the first gets the manifest."""
        with self.folder.saving(commits=not (launch and launch.rank), alone=not launch):
            self.team = launch and Team(self.folder, launch)
            with self.team.reporting() if self.team else contextlib.nullcontext():
                manifest = self._save()
        return None if launch and launch.rank else manifest

    def _save(self) -> Manifest | None:
        present = self.folder.sizes()
        is_taken, before = MANIFEST in present and not self.overwrite, None
        if MANIFEST in present:  # a damaged one may be replaced
            before = self.folder.read_manifest() if self.append else self.folder.read_json(MANIFEST)
        for each in (inputs := self.folder.read_inputs(before or {})):
            self.contents.learn(each["files"])
        is_shared = bool(self.team or self.workers.executor or self.workers.processes)
        if before and self.append:
            return self._append(before, inputs)
        if is_taken and is_shared and before and (plan := self._plan()).made(inputs):
            if (verdict := self._check_finished(plan, before, plan.inputs)).is_stale:
                raise FileExistsError(
                    f"{self.folder.path} holds rows that are out of date: {verdict.reason}. "
                    "Pass overwrite=True to replace them"
                )
            self._say_nothing_done(verdict)
            self._count(before["parts"])
            return self.folder.read_manifest()
        if isinstance(self.node, Cache) and not self.team and (not is_shared or self.node.is_built()):
            if not is_taken:
                return self._commit(self._copied(self.node, {} if self.overwrite else present), before)
            if _holds(self.folder, self.node):
                self._say_nothing_done(Verdict())
                return before
        if is_taken:
            raise self._taken()
        records = self._build(plan := self._plan(), 0)
        return None if records is None else self._commit(self._manifest(records, plan.described()), before)

    def _commit(self, manifest: Manifest, before: Manifest | None) -> Manifest:
        self.folder.commit(manifest, replaces=before)
        return manifest

    def _plan(self) -> SavePlan:
        return SavePlan(self.steps, self.version, self.epoch, self.contents)

    def _taken(self) -> FileExistsError:
        is_alone = not (self.team or self.workers.executor)
        return FileExistsError(
            f"{self.folder.path} holds saved rows already: pass overwrite=True to replace them, or append=True to add "
            f"those of new files{'. In a job of many ranks, save from one' * is_alone}"
        )

    def _check(self, made: Sequence[Made]) -> Verdict:
        if not (made and self.steps.traits.user_code):
            return Verdict()
        with contextlib.ExitStack() as stack:
            for counts in all_counters(self.steps):  # the check is no pass over the rows
                stack.callback(counts.rewinder())
            return check_saved(self.folder, made, self.epoch, self._workers.executor)

    def _check_finished(self, plan: SavePlan, manifest: Manifest, saved: Sequence[Input | None]) -> Verdict:
        if not self.steps.traits.user_code or (self.team and self.team.rank):
            return Verdict()
        return self._check(plan.behind(manifest["parts"], saved))

    def _say_nothing_done(self, verdict: Verdict) -> None:
        if not (self.team and self.team.rank):
            message = "%s has these rows already%s, so nothing was saved. To make them again, pass overwrite=True"
            logger.warning(message, self.folder.path, verdict.doubt)

    def _manifest(self, records: list[Record], inputs: list[Any]) -> Manifest:
        return {
            "steps": step_labels(self.node),
            "pad_id": self.steps.pad_id,
            "reshaped": sorted(reshaped(self.node)),
            "roles": _declared_roles(self.steps, records),
            "inputs": inputs,
            **({"in_order": True} if self.in_order else {}),
            **({"images": True} if has_images(self.steps) else {}),
            "parts": records,
        }

    def _append(self, old: Manifest, inputs: list[Any]) -> Manifest | None:
        if not (plan := self._plan()).is_certain:
            plan.fingerprints.warn_of_unkeyed("save(append=True)")
        appending = Appending(self.folder.path, old | {"inputs": inputs}, plan, step_labels(self.node))
        new, saved = appending.new_inputs(), appending.saved_inputs()
        plan.inputs = new
        plan.pieces  # noqa: B018 (their digests, before any function runs)
        appending.check_fresh(verdict := self._check_finished(plan, old, saved), adds=bool(new))
        if not new:
            self._say_nothing_done(verdict)
            commits = appending.moved and not (self.team and self.team.rank)
            return self._commit(old | {"inputs": appending.old_inputs()}, old) if commits else old
        if (records := self._build(plan, len(old["parts"]))) is None:
            return None
        if self.in_order:
            appending.check_in_order()
        appending.check_not_doubled(records)
        new_manifest = self._manifest(old["parts"] + records, appending.old_inputs() + plan.described())
        appended_at = [*old.get("appended_at", ()), len(old["parts"])]
        roles = new_manifest["roles"] | old["roles"]
        return self._commit(old | new_manifest | {"roles": roles, "appended_at": appended_at}, old)

    def _copied(self, cache: Cache, present: dict[str, int]) -> Manifest:
        plan = self._plan() if files_of(self.steps) else None  # before the functions run, and may change
        records, inputs = _copy_parts(cache, self.folder, present), []
        if plan and files_of(self.steps) == files_of(cache.child):
            hashes = {file: cache.folder.known_hash(file) for file in read_by(self.steps) if needs_hash(file)}
            self.contents.learn(source_of(file, known) for file, known in hashes.items() if known)
            with contextlib.suppress(DataError):  # the files have changed since the cache was opened
                inputs = plan.described()
            self.in_order = len(records) == 1 < len(plan.inputs)
            records = self._tagged(plan, plan.inputs, records) if inputs else records
        self.steps = cache
        return self._manifest(records, inputs)

    def _build(self, plan: SavePlan, first: int) -> list[Record] | None:
        """The records of all tasks. None on a rank that does not commit."""
        if not self.team:
            tasks = plan.tasks(self.folder, first)
            whole = f"{first}-{hash_texts('in order', *(task.key.partition('-')[2] for task in tasks))}"
            records = self._made_in_any_order(plan, tasks, PartTask(plan.partitions, self.folder, whole))
        else:
            tasks = plan.tasks(self.folder, first, self.team.shares(plan)[self.team.rank])
            records = self._made(plan, tasks, PartTask(plan.partitions, _NotInOrder(self.folder.path), ""))
            if self.team.rank:
                self.team.finish(plan)
                return None
            records += self.team.collect(plan, first)
            self._check_ranks(self.team, plan, first, records)
        self._count(records)
        return self._tagged(plan, [own for _, own in plan.pieces], records)

    def _tagged(self, plan: SavePlan, pieces: Sequence[Input], records: list[Record]) -> list[Record]:
        """So that a later run can check them."""
        if len(pieces) != len(records) or not any(own.steps and own.node.traits.user_code for own in pieces):
            return records
        return [record | {"task": tag} for record, tag in zip(records, plan.tags(pieces), strict=True)]

    def _check_ranks(self, team: Team, plan: SavePlan, first: int, records: list[Record]) -> None:
        """What one rank has found out of date is so for all. And one that ended in an earlier job checked nothing."""
        shares, numbers = team.shares(plan), range(len(records))
        kept = [number for rank in sorted(team.kept) for number in numbers[shares[rank]]]
        made = [Made([plan.pieces[number].own.node], [records[number]]) for number in kept]
        if kept and (team.found_stale or (team.kept != {0} and self._check(made).is_stale)):
            tasks = plan.tasks(self.folder, first)
            self._forget([tasks[number] for number in kept])
            raise LoaderError(
                f"{self.folder.path} is unfinished: some ranks kept parts of an earlier run, but something that a "
                "function reads has changed since. Run the job again, which makes those parts anew"
            )

    def _forget(self, tasks: Sequence[PartTask]) -> None:
        """Without its receipt no run takes a part up again. The file stays, as the manifest may list it."""
        self.folder.remove(*(receipt_name(task.key) for task in tasks))

    def _made_in_any_order(self, plan: SavePlan, tasks: list[PartTask], whole: PartTask) -> list[Record]:
        """Separate parts, unless this run or an earlier one finds that a function must see all rows in order."""
        if self.steps.traits.user_code and receipt_name(whole.key) in self.folder.sizes():
            tasks = [whole]
        try:
            return self._made(plan, tasks, whole)
        except CannotUndo:
            self.folder.write_json(receipt_name(whole.key), {})
            raise

    def _made(self, plan: SavePlan, tasks: Sequence[PartTask], whole: PartTask) -> list[Record]:
        maker, is_divided = PartMaker("Saving", self.epoch), len(plan.pieces) > 1
        watch = Watch(whole.partitions) if self.steps.traits.user_code and plan.is_keyed else None
        if watch and is_divided and (watch.iterators or not watch.can_undo):
            tasks = [whole]
        found = self._found(plan, tasks)
        missing = [task for task, record in zip(tasks, found, strict=True) if not record]
        is_away = self.workers.executor or self.workers.processes
        in_order = (
            InOrder(whole, Watch, [own.node for _, own in plan.pieces]) if watch and (is_divided or is_away) else None
        )
        made = maker.build_all(missing, self._workers, in_order) if missing else []
        self.in_order = maker.went_in_order or tasks == [whole] or bool(watch and watch.changed())
        if maker.went_in_order:
            return made
        fresh = iter(made)
        return [record or next(fresh) for record in found]

    def _found(self, plan: SavePlan, tasks: Sequence[PartTask]) -> list[Record | None]:
        found = finished_parts(self.folder, tasks)
        made = [Made(task.partitions, [record]) for task, record in zip(tasks, found, strict=True) if record]
        if not made:
            return found
        if not plan.is_certain:
            plan.fingerprints.warn_of_unkeyed("save() does not go on from an earlier run, as it")
            return [None] * len(tasks)
        verdict = self._check(made)
        if verdict.finding.kind in ("same", "random") and (all(found) or not verdict.spoiled):
            message = "%s keeps %d of %d parts from an earlier run%s. %s"
            logger.warning(message, self.folder.path, len(made), len(tasks), verdict.doubt, _AFRESH)
            if self.team:
                self.team.kept.add(self.team.rank)
            return found
        self._forget(tasks)
        if verdict.spoiled:
            raise CannotUndo(
                "a function changed what it captures while the parts of an earlier run were checked, and that cannot "
                "be undone: start again"
            )
        logger.warning("%s makes the %d parts of an earlier run again: %s", self.folder.path, len(made), verdict.reason)
        if self.team:
            self.team.found_stale = True
        return [None] * len(tasks)

    @functools.cached_property
    def _workers(self) -> Workers:
        if not self.workers.executor:
            return self.workers
        if caches_of(self.steps):
            logger.warning(
                "save() runs here and not on the executor, whose workers lack the cache() among its steps: leave that "
                "out, or save at that point and go on from load()"
            )
            return Workers()
        for stage in filter(None, (step.decoder() for step in self.steps.running())):
            stage.prepare()
            stage.tokenizer.carry()
        return self.workers

    def _count(self, records: Sequence[Record]) -> None:
        """What earlier runs and other ranks dropped."""
        counters = all_counters(self.steps)
        for kind, count in (stored_counts(records) - sum(counters, Counter[str]())).items() if counters else ():
            counters[0].add(kind, count)


class _NotInOrder(SavedFolder):
    """Takes the place of the folder if ranks turn out to need one part in order."""

    def add_part(self, *_: Any) -> NoReturn:
        raise LoaderError(
            "a function changes what it captures, so it must see all rows in order, and ranks cannot divide them: "
            f"save to {self.path} from one process"
        )


def _declared_roles(node: Node, records: list[Record]) -> dict[str, list[Any]]:
    """The roles that steps gave, which the rows alone may no longer show. The rule finds the others again."""
    kinds = {(name, layout[0]): None for record in records for name, layout in record["columns"].items()}
    names = [name for name, kind in kinds if kind not in ("number", "text", "bytes")]
    roles = {name: role for name in names if (role := node.declared(name, guess=True))}
    pad_ids = {name: pad_id_of(role, node) for name, role in roles.items() if role.kind == "tokens"}
    return {name: [role.kind, role.group, pad_ids.get(name)] for name, role in roles.items()}


def _holds(folder: SavedFolder, cache: Cache) -> bool:
    """Whether the folder is known to hold these very rows, as when a script is run again."""
    try:
        saved = [record["checksum"] for record in folder.read_manifest()["parts"]]
    except DataError:
        return False
    return saved == [record["checksum"] for record in cache.records]


def _copy_parts(cache: Cache, folder: SavedFolder, present: dict[str, int]) -> list[Record]:
    def copy(part: int) -> Record:
        record = {field: value for field, value in cache.records[part].items() if field not in ("key", "stamp")}
        name = part_name(part, record["checksum"])
        if present.get(name) != record["bytes"]:  # else a save that was interrupted has copied it
            cache.folder.map_part(cache.records[part])  # which checks it
            folder.copy_in(cache.folder.part_path(cache.records[part]["key"]), name)
        record |= {"first_number": first} if (first := cache.first_number(part)) else {}
        return record | {"name": name, "files": list(cache.line_files(part))}

    return run_all(copy, range(len(cache.records)), MOST_THREADS)
