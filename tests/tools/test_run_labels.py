"""How runs that no study has made are named in a report."""

from resumable.tools.study.run_labels import seed_label, variant_names


def test_the_config_names_variants_if_it_tells_them_apart():
    recipes = [{"config.lr": lr, "optimizer.lr": lr, "config.norm": "yes"} for lr in (0.1, 0.01)]
    assert variant_names(recipes) == ["lr=0.1", "lr=0.01"]


def test_other_settings_name_variants_that_the_config_does_not():
    assert variant_names([{"config.a": 1}, {"config.a": 1, "clip": 2}]) == ["clip=null", "clip=2"]
    assert variant_names([{"config.a": 1}]) == ["all runs"]


def test_names_that_are_cut_to_the_same_text_are_numbered():
    long = "x" * 40
    recipes = [{"config.a": value} for value in ("short", long + "1", long + "2")]
    assert variant_names(recipes) == ["a=short", f"a={long} (#2)", f"a={long} (#3)"]


def test_only_seeds_that_differ_from_the_runs_are_shown():
    settings = {"seed": 1, "seeds.init": 1, "seeds.order": 2, "config.seeds.order": 2, "train.seed": None, "lr": 3}
    assert seed_label(settings) == "1 order=2"
