//! The manual's examples that need a kernel.

use callscope_testkit::{Guest, Scratch, commands_in, transcripts_in};

#[test]
fn the_narrow_recipes_run() {
    run_recipes(false);
}

/// Thousands of probes take an emulated kernel minutes.
#[test]
#[ignore = "long"]
fn the_wide_recipes_run() {
    run_recipes(true);
}

fn run_recipes(wide: bool) {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -pthread $ROOT/examples/shop.c -o shop");
    let recipes = ["recipes.md", "probes.md", "uprobes.md"].map(commands_in).concat();
    let recipes: Vec<_> = recipes.iter().filter_map(|line| line.strip_prefix("sudo ")).collect();
    assert!(recipes.len() > 5);
    let is_wide = |recipe: &str| recipe.contains("kernel:*") || recipe.contains("vfs_write -- ");
    for recipe in recipes.into_iter().filter(|recipe| is_wide(recipe) == wide) {
        let recipe = recipe.replace(" --duration 10s", "").replace(" -a", " -a --duration 100ms");
        let run = Guest::Linux6_12WithDebugInfo.shell(&scratch, &format!("{recipe} >/dev/null"));
        let has_probed = run.stderr.contains(" probed, ") && !run.stderr.contains(" 0 functions");
        assert!(run.status == 0 && has_probed, "{recipe}: {}", run.stderr);
    }
}

#[test]
fn the_queries_print_what_the_manual_shows() {
    let mut queries = transcripts_in("kernel.md");
    queries.retain(|(command, _)| command.contains(" lines ") || command.contains(" explain "));
    assert_eq!(queries.len(), 3);
    let root = Guest::Linux6_12WithDebugInfo.files().display().to_string();
    let module = format!("-x {root}/lib/modules/*/kernel/fs/ext4/ext4.ko.xz");
    for (command, shown) in queries {
        let run =
            Scratch::empty().shell(&format!("{command} {module} --debug-dir {root}/usr/lib/debug"));
        // An offset changes with each build of the kernel.
        assert_eq!(run.stdout.trim_end().split("+0x").next(), shown.split("+0x").next());
    }
}
