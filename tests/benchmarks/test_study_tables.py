from study_tables import BLOCK, KEPT, PAGE, with_current_tables


def test_the_results_page_has_the_tables_that_the_kept_scores_give():
    page = PAGE.read_text("utf-8")
    assert {block[2] for block in BLOCK.finditer(page)} == {folder.name for folder in KEPT.iterdir()} != set()
    assert page == with_current_tables(page), "run python benchmarks/study_tables.py"
