"""The model of what each column is for."""

from tests.compositions.model import is_list, only_if

IGNORED = -100
HEADS = ("tokens", "targets", "sequence", "classes")
ENDINGS = {
    "input_ids": "tokens",
    "labels": "labels",
    "attention_mask": "attention_mask",
    "loss_mask": "loss_mask",
    "completion_mask": "loss_mask",
    "position_ids": "per_token",
    "segment_ids": "per_token",
}
MAIN = ""
OTHER = ("other", None)


def by_name(name):
    """A role is a kind and the head of its group."""
    for ending, kind in ENDINGS.items():
        if name == ending or name.endswith(f"_{ending}"):
            return kind, MAIN if name == ending and kind != "tokens" else name.removesuffix(ending) + "input_ids"
    return None


def roles_of(model):
    """What steps declared, else what the name says, else how the column lines up with the tokens."""
    rows = model.some_rows()
    only_if(rows and not model.shifted)
    names = list({name: None for row in rows for name in row})
    lists = [name for name in names if any(is_list(row.get(name)) for row in rows)]
    roles = {name: model.roles.get(name) or (name != "labels" and by_name(name)) for name in lists}
    heads = [name for name in lists if roles[name] and roles[name][0] == "tokens"]
    if not heads and lists[:1] == ["tokens"]:
        heads, roles["tokens"] = ["tokens"], ("tokens", "tokens")
    only_if((heads or not lists) and ("tokens" not in lists or heads[0] == "tokens"))
    for name in lists:
        is_image = model.images and not by_name(name) and any(_axes(row.get(name)) == 3 for row in rows)
        roles[name] = roles[name] or _by_sample(name, heads, rows, is_image)
    return roles | {name: ("class", None) if name == "labels" else OTHER for name in names if name not in lists}


def _axes(value):
    return 1 + max(map(_axes, value), default=0) if is_list(value) else 0


def _by_sample(name, heads, rows, is_image):
    rows = [row for row in rows if is_list(row.get(name))]
    only_if(len(rows) >= 6)  # with fewer, it matters which of them are sampled
    varies = len({len(row[name]) for row in rows}) > 1
    if name == "labels" and any(other.startswith("decoder_") for row in rows for other in row):
        return "targets", name
    for head in heads:
        share = sum(len(row[name]) == len(row.get(head) or ()) for row in rows) / len(rows)
        tokens_vary = len({len(row.get(head) or ()) for row in rows}) > 1
        if varies or not tokens_vary:
            only_if(not 0.25 < share < 0.75)
            if share > 0.5 and (tokens_vary or not is_image):
                return "labels" if name == "labels" else "per_token", head
    if name == "labels":
        return "targets" if varies else "classes", name
    integers = all(type(value) is int for row in rows for value in row[name])
    return ("sequence", name) if (varies or integers) and not is_image else OTHER


def chosen_roles(roles, columns, alone=False):
    """Under `columns=`. Conventional names come along: all of them, or if `alone`, those beside the tokens."""
    if not columns:
        return roles
    others = {
        name: role if by_name(name) and (not alone or role[1] in (MAIN, "input_ids")) else OTHER
        for name, role in roles.items()
    }
    return others | {name: by_name(name) or ("per_token", MAIN) for name in columns}


def groups_of(row, roles):
    """For each head, the main one first, the kind of each column of its group that the row has."""
    roles = {name: roles.get(name) or by_name(name) for name, value in row.items() if is_list(value)}
    only_if(all(roles.values()))
    heads = [name for name, (kind, _) in roles.items() if kind in HEADS]
    heads.sort(key=lambda name: (roles[name][0] != "tokens", name.startswith("decoder_"), name != "input_ids"))
    groups = {head: {head: roles[head][0]} for head in heads}
    for name, (kind, head) in roles.items():
        if kind not in (*HEADS, "other"):
            head = "labels" if head == "decoder_input_ids" and head not in groups else head or next(iter(heads), None)
            only_if(head in groups)
            groups[head][name] = kind
    return groups


def without_loss(row, roles):
    """A row that is not `valid`."""

    def filled(value, fill):
        return [filled(each, fill) for each in value] if is_list(value) else value if value is None else fill

    fills = {"labels": IGNORED, "targets": IGNORED, "classes": IGNORED, "class": IGNORED, "loss_mask": 0}
    kinds = {name: (roles.get(name) or by_name(name) or OTHER)[0] for name in row}
    return {name: filled(value, fills[kinds[name]]) if kinds[name] in fills else value for name, value in row.items()}
