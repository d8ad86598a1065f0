"""Writes docs/api.md from the source, which it reads and never imports."""

import re
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("api.md")
START = "<!-- Written by `python docs/write_api.py`, from here -->"
# A title, the page that explains it, and its names. An adapter's module stands for all of its own.
SECTIONS = [
    ("Contracts", "contracts.md", "Field Padded Schema ArrayDict"),
    ("Checked calls", "checked.md", "shape_checked On CheckedEnv"),
    ("Vector env", "vector-env.md", "VectorEnv with_final_obs"),
    ("Replay buffer", "replay-buffer.md", "ReplayBuffer Batch Prioritized Mixture"),
    ("Rollout buffer", "rollout-buffer.md", "RolloutBuffer RolloutBatch"),
    ("Demonstrations", "demos.md", "Demos convert Recorder"),
    ("Devices", "devices.md", "doctor"),
    (
        "Errors",
        "errors.md",
        "ContractError ShapeError DTypeError DeviceError StructureError DemoError",
    ),
    ("Several learners", "processes.md#several-learners", "integrations.torchrun"),
    ("Ray", "ray.md", "integrations.ray"),
    ("Stable-Baselines3", "sb3.md", "integrations.sb3"),
    ("Gymnasium", "gymnasium.md", "integrations.gymnasium"),
    ("CleanRL", "cleanrl.md", "integrations.cleanrl"),
    ("TorchRL", "torchrl.md", "integrations.torchrl"),
    ("Tianshou", "tianshou.md", "integrations.tianshou"),
    ("rsl_rl", "rsl-rl.md", "integrations.rsl_rl"),
    ("Isaac", "isaac.md", "integrations.isaac"),
    ("garage", "garage.md", "integrations.garage"),
    ("ManiSkill2-Learn", "maniskill-learn.md", "integrations.maniskill_learn"),
]
WIDTH = 96
# Private names whose values would tell a caller nothing
SHOWN_AS = {"_AS_SAVED": "AS_SAVED", "_UNSET": "True", "_T": "T", "Node": "Field"}
MADE_BY_METHODS = ("ArrayDict", "Demos")


def page():
    search = [PAGE.parent.parent / "src"]
    package = griffe.load(
        "obsbuf", search_paths=search, allow_inspection=False, resolve_aliases=True
    )
    parts = [PAGE.read_text("utf-8").partition(START)[0] + START]
    for title, guide, names in SECTIONS:
        parts += [f"## {title}", f"See the [guide]({guide})."]
        found = {}
        for name in names.split():
            is_module = name.startswith("integrations.")
            paths = [f"{name}.{each}" for each in package[name].exports] if is_module else [name]
            found |= {f"obsbuf.{path}": target(package, path) for path in paths}
        for path, each in found.items():
            parts += [f"### `{path}`", *describe(each, found.values())]
    return "\n\n".join(filter(None, parts)) + "\n"


def target(package, path):
    found = resolved(package[path])
    # In a package, a function hides the module of the same name; Griffe keeps the module.
    return resolved(found[found.name]) if found.is_module else found


def resolved(member):
    return member.final_target if member.is_alias else member


def describe(found, others):
    if found.is_function:
        return [signatures(found.name, found), docstring(found)]
    members = {name: resolved(member) for name, member in found.all_members.items()}
    init = None if found.name in MADE_BY_METHODS else members.get("__init__")
    shown_bases = [base for base in found.mro() if base in others]
    inherited = [resolved(each) for base in shown_bases for each in base.all_members.values()]
    members = {n: m for n, m in members.items() if n[0] != "_" and m not in inherited}
    is_own = init and init not in inherited
    parts = [is_own and signatures(found.name, init), docstring(found), is_own and docstring(init)]
    parts += [f"It has the members of `{base.name}`." for base in shown_bases[:1]]

    stated = init.parameters if init else ()
    attributes = [
        attribute(each)
        for name, each in members.items()
        if each.is_attribute and (each.docstring or name not in stated)
    ]
    parts += ["Attributes:", "\n".join(attributes)] if attributes else []
    for name, each in members.items():
        if each.is_function:
            parts += [f"#### `{found.name}.{name}`", signatures(name, each), docstring(each)]
    return parts


def attribute(found):
    kind = f": {spelled_out(found.annotation, found.module)}" if found.annotation else ""
    text = " ".join(docstring(found).split())
    return f"- `{found.name}{kind}`" + (f". {text}" if text else "")


def signatures(name, function):
    forms = [signature(name, form) for form in function.overloads or [function]]
    return "```py\n" + "\n".join(forms) + "\n```"  # not "python", which is run as an example


def signature(name, function):
    kinds, parts, has_star = griffe.ParameterKind, [], False
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        if each.kind is kinds.keyword_only and not has_star:
            parts.append("*")
        has_star |= each.kind in (kinds.keyword_only, kinds.var_positional)
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        text = stars + each.name
        if each.annotation:
            text += f": {spelled_out(each.annotation, function.module)}"
        if each.default is not None and not stars:
            text += f" = {spelled_out(each.default, function.module)}"
        parts.append(text)
    returns = spelled_out(function.returns, function.module)
    end = ")" if returns in (None, "None") else f") -> {returns}"
    if len(line := f"{name}({', '.join(parts)}{end}") <= WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + end


def docstring(found):
    """As Markdown: the entries of a Google-style section become a list."""

    def section(match):
        entries = re.sub(r"\n {5,}", " ", match[2])
        return f"{match[1]}:\n" + re.sub(r"\n {4}(?:([\w*]+(?:, \w+)*): )?", listed, entries)

    def listed(match):
        return f"\n- `{match[1].replace(', ', '`, `')}`: " if match[1] else "\n"

    text = found.docstring.value if found.docstring else ""
    return re.sub(r"^(Args|Raises|Returns|Yields):((?:\n {4}.+)+)", section, text, flags=re.M)


def spelled_out(expression, module):
    """The expression as text, with each constant or type alias replaced by its value."""
    if not isinstance(expression, griffe.Expr):
        return expression
    words = []
    for part in expression.iterate(flat=True):
        name = part if isinstance(part, str) else part.name
        found = definition(name, module) if name.isidentifier() else None
        if name in SHOWN_AS or found is None:
            words.append(SHOWN_AS.get(name, name))
        else:
            words.append(str(spelled_out(found.value, found.module)))
    return "".join(words)


def definition(name, module):
    try:
        found = module.members[name]
        found = found.final_target if found.is_alias else found
    except (KeyError, griffe.AliasResolutionError):  # a builtin, or another package's
        return None
    is_recursive = found.is_attribute and name in str(found.value)
    return found if found.is_attribute and not is_recursive else None


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
