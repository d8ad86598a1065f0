"""Makes the API reference show what a caller sees. mkdocs.yml gives this extension to Griffe."""

import griffe

# Private names whose values would tell a caller nothing
SHOWN_AS = {"_AS_SAVED": "AS_SAVED", "_UNSET": "True", "_T": "T", "Node": "Field"}
MADE_BY_METHODS = ("ArrayDict", "Demos")


class PublicView(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for name in pkg.exports:
            # In a package, a function hides the module of the same name; Griffe keeps the module.
            if (found := pkg[name]).is_module:
                pkg.set_member(name, griffe.Alias(name, found.final_target[name]))

    def on_class(self, *, cls, **_):
        if cls.name in MADE_BY_METHODS:
            cls.members.pop("__init__", None)
        for name, member in list(cls.members.items()):
            is_bare = not member.is_alias and member.is_attribute and not member.docstring
            # The signature shows it already, or it is one of SB3's arrays, which only raise.
            if is_bare and (name in cls.parameters or str(member.value) == "_Absent()"):
                del cls.members[name]

    def on_function(self, *, func, **_):
        for form in (func, *(func.overloads or ())):
            form.returns = spelled_out(form.returns, func.module)
            for parameter in form.parameters:
                parameter.annotation = spelled_out(parameter.annotation, func.module)
                parameter.default = spelled_out(parameter.default, func.module)

    def on_attribute(self, *, attr, **_):
        attr.annotation = spelled_out(attr.annotation, attr.module)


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
