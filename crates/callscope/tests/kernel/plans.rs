//! The BPF machine against the reference interpreter, on random plans.
//!
//! The test binary runs itself in the guest. There it probes a syscall that does nothing, and
//! calls it with arguments that point into a page of known bytes.
#![cfg(feature = "bpf")]
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;

use callscope_bpf::{Engine, Needs, Options, ProbeKind, Scope, Support};
use callscope_contract::Inbox;
use callscope_model::interpret::Machine;
use callscope_model::record::{Reading, Status};
use callscope_model::{
    BinaryOp, Capture, Consumer, Expr, FileAddress, Function, Ids, Item, Place, Plan, Provider,
    Read, Record, Role, SiteId, Space, Target, TextTest, UnaryOp,
};
use callscope_testkit::{Scratch, on_current_kernels};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// `tuxcall`, which no kernel implements.
const SYSCALL: u32 = 184;
/// Far from all other memory of the process, so that whatever is outside it faults.
const PAGE: u64 = 0x1000_0000;
const PAGE_SIZE: usize = 4096;
const THREAD_NAME: &[u8; 16] = b"plan-runner\0\0\0\0\0";

on_current_kernels! {
    fn plans_give_what_the_interpreter_gives(guest) {
        let scratch = Scratch::empty();
        std::fs::copy(std::env::current_exe().unwrap(), scratch.join("tests")).unwrap();
        let report = guest.sh(&scratch, "./tests --ignored --exact plans::in_a_guest");
        assert!(report.contains("1 passed"), "{report}");
    }
}

#[test]
#[ignore = "run by plans_give_what_the_interpreter_gives, since it needs a guest"]
fn in_a_guest() {
    let page = map_page();
    rustix::thread::set_name(c"plan-runner").unwrap();
    let tracer = RefCell::new(Tracer::start());
    let config = Config { cases: 400, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&(plan(), prop::array::uniform6(word())), |(plan, arguments)| {
        let machine = Machine {
            arguments: arguments.to_vec(),
            entry: arguments.to_vec(),
            comm: *THREAD_NAME,
            memory: vec![(PAGE, page.clone())],
            ..Machine::default()
        };
        let wanted = machine.run(&plan);
        let got = tracer.borrow_mut().run(&plan, arguments);
        let read = |payload| readings(&plan, payload);
        prop_assert_eq!(got.as_deref().map(read), wanted.as_deref().map(read));
        Ok(())
    });
    outcome.unwrap();
}

/// A payload, less what the engines need not agree on: padding, and bytes before a fault.
fn readings<'a>(plan: &Plan, mut payload: &'a [u64]) -> Vec<Reading<'a>> {
    let mut readings = Vec::new();
    for read in &plan.reads {
        let reading;
        (reading, payload) = Reading::split(read, payload).expect("a whole payload");
        let is_partial = reading.status == Status::Fault && reading.address.is_some();
        readings.push(Reading { bytes: if is_partial { &[] } else { reading.bytes }, ..reading });
    }
    assert!(payload.is_empty());
    readings
}

/// Fills the page with pointers into itself, then with short texts. The last has no NUL.
fn map_page() -> Vec<u8> {
    let pointers = (0..64).flat_map(|index| (PAGE + index * 520 % 4096).to_le_bytes());
    let texts = b"ab\0aab\0\0abababababababab\0b".iter().copied().cycle();
    let mut bytes: Vec<u8> = pointers.chain(texts).take(PAGE_SIZE).collect();
    bytes[PAGE_SIZE - 12..].fill(b'a');
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the mapping replaces nothing, and is checked before a page is copied to it.
    unsafe {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let page = libc::mmap(PAGE as *mut _, PAGE_SIZE, access, flags, -1, 0);
        assert_eq!(page as u64, PAGE);
        page.cast::<u8>().copy_from(bytes.as_ptr(), PAGE_SIZE);
    }
    bytes
}

fn word() -> impl Strategy<Value = u64> {
    let end = PAGE + PAGE_SIZE as u64;
    prop_oneof![
        3 => PAGE..PAGE + 700,
        2 => end - 40..end + 2,
        2 => (-3i64..70).prop_map(|small| small as u64),
        1 => Just(1 << 63),
        1 => any::<u64>(),
    ]
}

fn expression() -> impl Strategy<Value = Expr> {
    use BinaryOp::*;
    let argument = || 0..6u8;
    let text = prop::collection::vec(select(&b"ab\0"[..]), 0..4);
    let name = (0..=16usize, any::<bool>()).prop_map(|(length, differs)| {
        let mut prefix = THREAD_NAME[..length].to_vec();
        prefix.extend(differs.then_some(b'?'));
        Expr::CommIs(TextTest { prefix })
    });
    let leaf = prop_oneof![
        4 => word().prop_map(Expr::Const),
        1 => word().prop_map(FileAddress).prop_map(Expr::Address),
        4 => argument().prop_map(Expr::Argument),
        1 => argument().prop_map(Expr::Entry),
        1 => name,
    ];
    #[rustfmt::skip]
    let binary = &[
        Add, Sub, Mul, DivSigned, DivUnsigned, RemSigned, RemUnsigned, And, Or, Xor, Shl, Shr, Sar,
        Eq, Ne, LtSigned, LeSigned, LtUnsigned, LeUnsigned,
    ][..];
    leaf.prop_recursive(4, 16, 3, move |inner| {
        let unary = prop_oneof![
            select(&[1, 2, 4][..]).prop_map(UnaryOp::ZeroExtend),
            select(&[1, 2, 4][..]).prop_map(UnaryOp::SignExtend),
        ];
        let operand = || inner.clone();
        prop_oneof![
            2 => (operand(), select(&[1, 2, 4, 8][..])).prop_map(|(at, size)| at.load(size)),
            1 => (operand(), -9..9i64).prop_map(|(base, by)| base.offset(by)),
            1 => (unary, operand()).prop_map(|(op, value)| Expr::Unary(op, value.into())),
            5 => (select(binary), operand(), operand()).prop_map(|(op, a, b)| Expr::binary(op, a, b)),
            2 => (operand(), operand(), operand()).prop_map(|(a, b, c)| Expr::select(a, b, c)),
            1 => (operand(), text.clone())
                .prop_map(|(at, prefix)| Expr::TextIs(at.into(), TextTest { prefix })),
        ]
    })
}

fn plan() -> impl Strategy<Value = Plan> {
    let address = || prop_oneof![word().prop_map(Expr::Const), expression()];
    let read = prop_oneof![
        6 => expression().prop_map(Read::Word),
        2 => (address(), address(), 0..40u32)
            .prop_map(|(address, length, limit)| Read::Bytes { address, length, limit }),
        3 => (address(), 0..20u32).prop_map(|(address, limit)| Read::Text { address, limit }),
        1 => Just(Read::Comm),
    ];
    (prop::option::weighted(0.3, expression()), prop::collection::vec(read, 0..12))
        .prop_map(|(condition, reads)| Plan { condition, reads, keeps_arguments: false })
}

/// The payloads of entries.
#[derive(Default)]
struct Entries {
    sites: Vec<SiteId>,
    payloads: Vec<Vec<u64>>,
}

impl Consumer for Entries {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Site(site) if site.role == Role::Entry => self.sites.push(site.id),
            Item::Records { words, .. } => {
                let entries = Record::all(words).filter(|it| self.sites.contains(&it.site()));
                self.payloads.extend(entries.map(|record| record.payload().to_vec()));
            }
            Item::Lost { .. } | Item::Skipped(_) => panic!("{item:?}"),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Tracer {
    engine: Engine,
    ids: Ids,
    entries: Entries,
}

impl Tracer {
    fn start() -> Tracer {
        let options =
            Options { scope: Scope::Process(std::process::id()), ..Options::for_no_task() };
        let needs = Needs { kinds: [ProbeKind::Syscall].into(), ..Needs::default() };
        let mut ids = Ids::default();
        let mut entries = Entries::default();
        let engine =
            Engine::start(Support::detect().unwrap(), &options, &needs, &mut ids, &mut entries);
        Tracer { engine: engine.unwrap(), ids, entries }
    }

    /// The payload that the plan writes, if its condition holds.
    fn run(&mut self, plan: &Plan, [a, b, c, d, e, f]: [u64; 6]) -> Option<Vec<u64>> {
        let target = Target {
            function: Function {
                name: "tuxcall".into(),
                object: "syscall".into(),
                provider: Provider::Syscall,
                space: Space::Kernel,
                file: None,
                line: None,
                exit: Capture::default(),
            },
            place: Place::Syscall { number: SYSCALL },
            trigger: false,
            capture: Capture { plan: plan.clone(), ..Capture::default() },
            layout: Default::default(),
        };
        let refusals = self.engine.set_kernel_targets(
            vec![target],
            &[],
            |_| None,
            &mut self.ids,
            &mut self.entries,
        );
        assert_eq!(refusals.unwrap(), []);
        // SAFETY: the kernel fails this syscall without looking at its arguments.
        unsafe { libc::syscall(SYSCALL.into(), a, b, c, d, e, f) };
        self.engine.poll(&mut Inbox::default(), &mut self.entries).unwrap();
        assert!(self.entries.payloads.len() <= 1, "{:?}", self.entries.payloads);
        self.entries.payloads.pop()
    }
}
