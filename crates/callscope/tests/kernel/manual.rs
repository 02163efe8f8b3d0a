//! The manual's examples that need root.

use callscope_testkit::{Guest, Scratch, commands_in};

#[test]
fn the_recipes_run() {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -pthread $ROOT/examples/shop.c -o shop");
    let recipes = commands_in("recipes.md");
    let recipes: Vec<_> = recipes.iter().filter_map(|line| line.strip_prefix("sudo ")).collect();
    assert!(recipes.len() > 5);
    for recipe in recipes {
        let recipe = recipe.replace(" --duration 10s", "").replace(" -a", " -a --duration 100ms");
        let run = Guest::Linux6_12WithDebugInfo.shell(&scratch, &format!("{recipe} >/dev/null"));
        let has_probed = run.stderr.contains(" probed, ") && !run.stderr.contains(" 0 functions");
        assert!(run.status == 0 && has_probed, "{recipe}: {}", run.stderr);
    }
}
