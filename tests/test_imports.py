import graphlib

from tests.data import needs


def test_no_modules_import_each_other_in_a_circle():
    """That includes imports inside functions, and those for annotations."""
    needs("grimp")
    import grimp

    graph = grimp.build_graph("nnsched", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 300
