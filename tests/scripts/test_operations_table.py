from nnsched.ops.registry import signature_of
from scripts.operations_table import PAGE, data_levels, page


def test_the_committed_page_is_current():
    assert PAGE.read_text() == page(), "run: python scripts/operations_table.py"


def test_the_types_shown_are_those_of_the_data_and_not_of_the_indices():
    levels = data_levels(signature_of("EMBEDDING_LOOKUP"))
    shown = {str(kind): level.ordinal for kind, level in levels.items() if level}
    assert shown == {"float32": 1, "int32": 3, "quint8": 3, "float16": 4, "qint8": 4}
