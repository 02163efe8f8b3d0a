//! Resolves requests against a made-up kernel: a folder with the files of `/proc` and `/sys`.

use std::fs;

use callscope_elf::DebugSearch;
use callscope_kernel::{Kernel, Limits, Resolution};
use callscope_model::{Place, Reason};
use callscope_probe::{Request, Spec};
use tempfile::TempDir;

const BASE: u64 = 0xffff_ffff_8100_0000;
const MULTI: Limits = Limits { multi: true, most_functions: None };

/// Each function in order of address, and whether it has an ftrace site.
const FUNCTIONS: [(&str, bool); 13] = [
    ("show", false),
    ("first", true),
    ("show", true),
    ("__pfx_walk", false),
    ("walk", true),
    ("walk.part.0", true),
    ("walk.cold", false),
    ("check.isra.0", true),
    ("trap", true),
    ("_raw_spin_lock", true),
    ("bpf_loop", true),
    ("last", true),
    ("__traceiter_work", true),
];

struct Fake {
    root: TempDir,
    kernel: Kernel,
}

fn address(index: usize) -> u64 {
    BASE + 0x100 * index as u64
}

impl Fake {
    fn new() -> Fake {
        let root = tempfile::tempdir().unwrap();
        let kernel = Kernel::under(root.path(), &DebugSearch::default());
        let fake = Fake { root, kernel };
        for (index, (name, traceable)) in FUNCTIONS.into_iter().enumerate() {
            fake.append("proc/kallsyms", &format!("{:x} t {name}", address(index)));
            if traceable {
                fake.append("sys/kernel/tracing/available_filter_functions", name);
            }
        }
        fake.append("sys/kernel/tracing/trace", "");
        let trap = format!("{:#x}-{:#x}\ttrap", address(8), address(9));
        fake.append("sys/kernel/debug/kprobes/blacklist", &trap);
        fake
    }

    fn append(&self, path: &str, line: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + line + "\n").unwrap();
    }

    fn resolve(&mut self, probes: &[&str], triggers: &[&str], excludes: &[&str]) -> Resolution {
        let parse = |specs: &[&str]| specs.iter().map(|text| Spec::parse(text).unwrap()).collect();
        let probes = parse(probes);
        let triggers = parse(triggers);
        let excludes = parse(excludes);
        let request = Request { probes, triggers, excludes, ..Request::default() };
        self.kernel.resolve(&request, &MULTI).unwrap()
    }

    fn unmatched(&self) -> Vec<Reason> {
        self.kernel.unmatched().iter().map(|refusal| refusal.reason).collect()
    }
}

fn names(resolution: &Resolution) -> Vec<&str> {
    resolution.targets.iter().map(|target| &*target.function.name).collect()
}

#[test]
fn a_glob_takes_real_functions_and_gives_a_reason_for_each_that_it_skips() {
    let resolution = Fake::new().resolve(&["kernel:*"], &[], &["kernel:l*"]);
    assert_eq!(names(&resolution), ["first", "show", "walk", "walk", "check"]);
    let skipped: Vec<_> = resolution.refusals.iter().map(|r| (&*r.function, r.reason)).collect();
    let expected = [
        ("show", Reason::Notrace),
        ("trap", Reason::Blacklisted),
        ("_raw_spin_lock", Reason::UnsafeToProbe),
        ("bpf_loop", Reason::UnsafeToProbe),
    ];
    assert_eq!(skipped, expected);
}

#[test]
fn of_two_statics_the_one_with_the_ftrace_site_is_probed() {
    let resolution = Fake::new().resolve(&["kernel:show"], &[], &[]);
    let places: Vec<_> = resolution.targets.iter().map(|target| &target.place).collect();
    assert!(matches!(places[..], [Place::Call(call)] if call.entry.0 == address(2)), "{places:?}");
}

#[test]
fn a_name_overrides_only_the_lesser_deny_list() {
    let resolution = Fake::new().resolve(&["kernel:bpf_loop", "kernel:_raw_spin_lock"], &[], &[]);
    assert_eq!(names(&resolution), ["bpf_loop"]);
}

#[test]
fn a_split_off_body_is_not_a_second_call_when_its_own_head_calls_it() {
    let resolution = Fake::new().resolve(&["kernel:walk"], &[], &[]);
    let [head, part] = &resolution.targets[..] else { panic!("{:?}", names(&resolution)) };
    let fires_from = |caller: u64| {
        let machine = callscope_model::interpret::Machine {
            return_address: Some(caller),
            ..Default::default()
        };
        [head, part].map(|target| machine.run(&target.capture.plan).is_some())
    };
    assert_eq!(fires_from(address(1) + 9), [true, true]);
    assert_eq!(fires_from(address(4) + 9), [true, false]);
}

#[test]
fn a_bare_trigger_takes_everything_safe_and_other_probes_replace_that() {
    let bare = Fake::new().resolve(&[], &["kernel:first"], &[]);
    assert_eq!(names(&bare), ["first", "show", "walk", "walk", "check", "last"]);
    assert!(bare.targets.iter().all(|t| t.trigger == (&*t.function.name == "first")));
    let left_out: Vec<_> = bare.refusals.iter().map(|refusal| &*refusal.function).collect();
    assert_eq!(left_out, ["trap", "_raw_spin_lock", "bpf_loop"]);
    let chosen = Fake::new().resolve(&["kernel:last"], &["kernel:first"], &[]);
    assert_eq!(names(&chosen), ["first", "last"]);
}

#[test]
fn a_request_that_can_show_nothing_is_unmatched() {
    let mut fake = Fake::new();
    for (probes, triggers, reason) in [
        (&["kernel:trap"][..], &[][..], Reason::Blacklisted),
        (&["kernel:last"], &["kernel:trap"], Reason::Blacklisted),
        (&["kernel:walk.cold"], &[], Reason::NotFound),
        (&["kernel:last:3"], &[], Reason::NoDebugInfo),
        (&["syscall:opne"], &[], Reason::NotFound),
        (&["syscall:read if nothing == 1"], &[], Reason::BadCapture),
    ] {
        fake.resolve(probes, triggers, &[]);
        assert_eq!(fake.unmatched(), [reason], "{probes:?} {triggers:?}");
    }
}

#[test]
fn a_module_is_matched_once_it_is_live() {
    let mut fake = Fake::new();
    let resolve = |fake: &mut Fake| fake.resolve(&["kernel:my-driver!*"], &[], &[]);
    assert!(resolve(&mut fake).targets.is_empty());
    assert_eq!(fake.unmatched(), [Reason::ModuleNotLoaded]);

    fake.append("proc/kallsyms", "ffffffffc0000010 t drive\t[my_driver]");
    fake.append("sys/kernel/tracing/available_filter_functions", "drive [my_driver]");
    fake.append("proc/modules", "my_driver 4096 1 - Loading 0xffffffffc0000000");
    assert_eq!(fake.kernel.refresh(), Ok(false));
    fake.append("proc/modules", "my_driver 4096 0 - Live 0xffffffffc0000000 (OE)");
    assert_eq!(fake.kernel.refresh(), Ok(true));
    assert_eq!(names(&resolve(&mut fake)), ["drive"]);
}

#[test]
fn hidden_addresses_are_a_matter_of_permission() {
    let mut fake = Fake::new();
    fs::write(fake.root.path().join("proc/kallsyms"), "0000000000000000 t first\n").unwrap();
    fake.resolve(&["kernel:first"], &[], &[]);
    assert_eq!(fake.unmatched(), [Reason::Permission]);
}
