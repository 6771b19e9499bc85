"""No message that the command can give asks for an argument of a Python call."""

import ast
import re

import pytest

from kitlib._errors import in_python, setting, spelling_settings
from kitlib._files import PACKAGE
from kitlib.notebook import command
from kitlib.notebook.settings import FLAGS, as_flag, as_key

PYTHON = re.compile(
    r"\b[a-z_]+=|`\.?[a-z_]+`|\b[a-z_.]+\((?!s\))"
    r"|\b(read_table|write_records|open_records|make_folds|DataFrame|LAYOUT|pandas)\b"
)
# All the code through which a folder and the flags pass. Later stages get only what `baseline` chose.
READERS = [
    *("data/*.py", "data/*/*.py", "leaks/*.py", "tasks/*.py", "entry/*.py", "members/submission.py"),
    *(f"notebook/{name}.py" for name in ("command", "file_names", "layouts", "roles", "workspace")),
    *("scoring/matching.py", "inputs/metadata.py", "inputs/example_index.py", "runs/probing/frozen.py"),
    *("_files.py", "config/catalog.py"),
]
# The functions there whose words the command never shows, by the reason.
UNREACHED = {
    "the command does not call it": """
        score _guess_task embed workspace Workspace.recipe _refuse_mixed_sets _deal_shards _find_files
        _name_sets Audit._sections _FORM ByRow.of _preprocessed preprocess_id
        preprocess_difference _call
    """,
    "it checks arguments that the command makes itself": """
        check_table target_columns fold_numbers _check_known check_records check_records_suit Records.table
        _units open_images open_any _open_own loss_named write_submission _first_look _labels _output index_of
        embedder_of no_class_token check_size check_weights check_categories _slot_numbers
    """,
    "the command has no masks and no corrected labels": """
        Masks.find _preprocessed_along corrected_labels label_caveats _listed
    """,
    "the command checks the flag first": "_checked_range Preprocessing.__post_init__",
    "it is code or a pattern, and no message": """
        _blended _stacked _with_parts finished _code Script.write Script._opening Script._closing
        Script._table_lines Script._trial_lines Metric.__repr__ _first_records
    """,
}


def spoken(node):
    """The text in this code, less its docstrings and what each front words for itself."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "in_python":
        yield from (text for argument in node.args[1:] for text in spoken(argument))
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("re.compile", "re.search"):
        return
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield from (text for child in ast.iter_child_nodes(node) for text in spoken(child))


def parts(tree, owner=""):
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from parts(node, f"{node.name}.")
        else:
            yield (
                owner,
                ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", ""),
                node,
            )


def naming_python(source):
    for owner, name, node in parts(ast.parse(source)):
        if found := [match[0] for text in spoken(node) for match in PYTHON.finditer(text)]:
            yield owner, name, found


def sources():
    files = sorted({file for pattern in READERS for file in PACKAGE.glob(pattern)})
    return {str(file.relative_to(PACKAGE)): file.read_text() for file in files}


@pytest.mark.parametrize(
    ("message", "is_flagged"),
    [
        ("'Pass positive=1.'", True),
        ("f'Drop {task=}.'", True),
        ("'Raise `hours`.'", True),
        ("'Call make_folds(table).'", True),
        ("in_python('Pass k=3.', 'Pass k=3.')", True),
        ("in_python('Pass k=3.') + setting('task', 'binary')", False),
    ],
)
def test_the_search_finds_what_it_should(message, is_flagged):
    assert (
        bool(list(naming_python(f"def f():\n    'Takes `x`.'\n    raise KitError({message})"))) == is_flagged
    )


def test_no_message_of_the_command_names_a_python_argument():
    excused = set(" ".join(UNREACHED.values()).split())
    found = [(file, *hit) for file, source in sources().items() for hit in naming_python(source)]
    assert [hit for hit in found if not excused & {hit[2], hit[1] + hit[2]}] == []
    assert excused - {name for _, owner, own, _ in found for name in (own, owner + own)} == set()


def test_every_setting_that_a_message_asks_for_is_a_flag():
    calls = (node for source in sources().values() for node in ast.walk(ast.parse(source)))
    names = [node.args[0] for node in calls if getattr(getattr(node, "func", None), "id", "") == "setting"]
    names = [name.args[1] if isinstance(name, ast.Call) else name for name in names]
    asked = {name.value for name in names if isinstance(name, ast.Constant)}
    assert {"positive", "separator", "on_bad", "folds"} <= asked <= {*FLAGS, *command._OWN_FLAGS}


def test_each_front_spells_a_setting_its_own_way():
    def said():
        return setting("label_pattern", "(a) b") + in_python(", or call it")

    assert said() == 'label_pattern="(a) b", or call it'
    with spelling_settings(as_key):
        assert said() == '"label_pattern": "(a) b" in LAYOUT'
    with spelling_settings(as_flag), spelling_settings(as_key):
        assert said() == "--label-pattern '(a) b'"
