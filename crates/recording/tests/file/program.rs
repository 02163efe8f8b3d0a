//! A made-up traced program, which knows the right answers.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use callscope_model::record::{Status, header, push_memory};
use callscope_model::{
    Capture, Cause, Consumer, Expr, Field, Finish, Function, FunctionId, Item, Layout, Member,
    Milestone, Nanos, Object, ObjectId, Piece, Plan, Provider, Read, Role, Shape, Site, SiteId,
    Source, Space, Start, Symbol, Thread,
};
use callscope_recording::Writer;
use zerocopy::IntoBytes;

use crate::{Fact, Facts};

const FUNCTIONS: u32 = 12;
const ROLES: [Role; 3] = [Role::Entry, Role::Tail, Role::Return];
/// It opens two frames at the start, and does nothing more.
pub const SLEEPER: Thread = Thread { pid: 40, tid: 43 };
const WORKERS: [Thread; 3] =
    [Thread { pid: 40, tid: 40 }, Thread { pid: 40, tid: 41 }, Thread { pid: 50, tid: 50 }];

pub struct Program {
    /// What was written, with its padding zeroed.
    pub facts: Facts,
    /// By a record's time, which is unique: the records of its thread's open frames just before it.
    pub open_before: HashMap<u64, Vec<u64>>,
    /// The records of each thread's open frames.
    pub stacks: HashMap<Thread, Vec<Vec<u64>>>,
    random: u64,
    time_ns: u64,
    defined: u32,
}

impl Program {
    /// Writes a whole recording.
    pub fn record(path: &Path, seed: u64, batches: usize) -> Program {
        let mut writer = Writer::create(path).unwrap();
        let mut program = Program::start(&mut writer, seed);
        writer.started().unwrap();
        program.run(&mut writer, batches);
        program.finish(writer);
        program
    }

    pub fn start(writer: &mut Writer, seed: u64) -> Program {
        let mut program = Program {
            facts: Facts::default(),
            open_before: HashMap::new(),
            stacks: HashMap::new(),
            random: seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1,
            time_ns: 1 << 40,
            defined: 0,
        };
        let start = Start { time: Nanos(program.time_ns), host: "here".into(), ..Start::default() };
        program.emit(writer, Item::Start(Arc::new(start)));
        let symbols = vec![Symbol { address: 0x1000, size: 64, name: "main".into() }];
        let object =
            Object { id: ObjectId(0), path: "/made-up".into(), build_id: [1, 2].into(), symbols };
        program.emit(writer, Item::Object(Arc::new(object)));
        (0..FUNCTIONS / 2).for_each(|_| program.define(writer));
        for thread in WORKERS.into_iter().chain([SLEEPER]) {
            let pid = thread.pid;
            let range = 0x5000..0x9000;
            program.emit(writer, Item::Mapped { pid, object: ObjectId(0), bias: 0x4000, range });
            program.emit(writer, Item::Named { thread, comm: &format!("thread-{}", thread.tid) });
        }
        let words = [program.enter(SLEEPER), program.enter(SLEEPER)].concat();
        program.emit(writer, Item::Records { thread: SLEEPER, words: &words });
        program
    }

    pub fn run(&mut self, writer: &mut Writer, batches: usize) {
        for _ in 0..batches {
            let thread = WORKERS[self.below(3) as usize];
            let words: Vec<_> = (0..=self.below(60)).flat_map(|_| self.step(thread)).collect();
            writer.accept(Item::Records { thread, words: &words }).unwrap();
            match self.below(40) {
                0 if self.defined < FUNCTIONS => self.define(writer),
                2 => self.emit(writer, Item::Repeat { thread, site: SiteId(1), stack_pointer: 8 }),
                _ => {}
            }
        }
    }

    pub fn finish(&mut self, mut writer: Writer) {
        let time = Nanos(self.time_ns);
        self.emit(&mut writer, Item::Lost { thread: WORKERS[2], time, count: 3 });
        self.emit(&mut writer, Item::Ended { thread: WORKERS[2], time, cause: Cause::Exit });
        let milestone = Milestone::Exec { argv: vec!["ls".into(), "-l".into()] };
        self.emit(&mut writer, Item::Milestone { thread: WORKERS[2], time, milestone });
        self.emit(
            &mut writer,
            Item::Finish(Finish { time, probed: 12, probe_cost: Nanos(30), ..Finish::default() }),
        );
        writer.close().unwrap();
    }

    /// Checks that `replayed` holds only true records, in order, and the true open frames.
    pub fn assert_truthful(&self, replayed: &Facts) {
        let mut originals = self.facts.records();
        assert!(replayed.records().all(|record| originals.any(|original| original == record)));
        for (index, fact) in replayed.0.iter().enumerate() {
            let Fact::Open(thread, open) = fact else { continue };
            let mut later =
                replayed.0[index..].iter().take_while(|it| !matches!(it, Fact::Lost(_)));
            let next = later.find(|it| matches!(it, Fact::Record(whose, _) if whose == thread));
            if let Some(Fact::Record(_, next)) = next {
                assert_eq!(open, &self.open_before[&next[1]]);
            }
        }
    }

    fn emit(&mut self, writer: &mut Writer, item: Item<'_>) {
        match item {
            // These are noted as they are made.
            Item::Records { .. } => {}
            _ => self.facts.accept(item.clone()).unwrap(),
        }
        writer.accept(item).unwrap();
    }

    fn define(&mut self, writer: &mut Writer) {
        let id = self.defined;
        self.defined += 1;
        let function = Function {
            name: format!("function_{id}").into(),
            object: "made-up".into(),
            provider: Provider::User,
            space: Space::User,
            file: Some("made-up.c".into()),
            line: Some(id),
            exit: capture(false),
        };
        self.emit(writer, Item::Function(FunctionId(id), Arc::new(function)));
        for role in ROLES {
            let site = Site {
                id: site_id(id, &role),
                space: Space::User,
                function: Some(FunctionId(id)),
                trigger: false,
                capture: Arc::new(capture(has_text(id, &role))),
                layout: Layout::default(),
                role,
            };
            self.emit(writer, Item::Site(Arc::new(site)));
        }
    }

    /// The next records of a thread.
    fn step(&mut self, thread: Thread) -> Vec<u64> {
        let top = self.stacks.get(&thread).and_then(|stack| stack.last());
        let Some((function, stack_pointer)) = top.map(|top| ((top[0] as u32 - 1) / 3, top[2]))
        else {
            return self.enter(thread);
        };
        match self.below(20) {
            0..9 => self.enter(thread),
            9 => {
                let callee = self.below(self.defined.into()) as u32;
                let tail = self.make(thread, function, &Role::Tail, stack_pointer);
                [tail, self.make(thread, callee, &Role::Entry, stack_pointer)].concat()
            }
            _ => self.make(thread, function, &Role::Return, stack_pointer),
        }
    }

    fn enter(&mut self, thread: Thread) -> Vec<u64> {
        let top = self.stacks.get(&thread).and_then(|stack| stack.last());
        let caller = top.map_or(u64::from(thread.tid) << 32, |top| top[2]);
        let function = self.below(self.defined.into()) as u32;
        let size = 16 << self.below(6);
        self.make(thread, function, &Role::Entry, caller - size)
    }

    /// Notes a record, and returns it as an engine would, with rubbish for padding.
    fn make(&mut self, thread: Thread, function: u32, role: &Role, stack_pointer: u64) -> Vec<u64> {
        let time_bits = self.below(20);
        let value_bits = self.below(64);
        self.time_ns += 1 + self.below(1 << time_bits);
        let mut words = vec![0, self.time_ns, stack_pointer, self.below(u64::MAX) >> value_bits];
        let mut padding = 0;
        if has_text(function, role) {
            let text = &b"words, and more words; ".repeat(9)[..self.below(200) as usize];
            let address = words[3];
            push_memory(&mut words, address, Status::Whole, text);
            padding = text.len().wrapping_neg() % 8;
        }
        words[0] = header(site_id(function, role), words.len(), 0);

        let stack = self.stacks.entry(thread).or_default();
        self.open_before.insert(self.time_ns, stack.concat());
        match role {
            Role::Return => stack.retain(|frame| frame[2] != stack_pointer),
            _ => stack.push(words.clone()),
        }
        self.facts.0.push(Fact::Record(thread, words.clone()));
        words.as_mut_bytes().iter_mut().rev().take(padding).for_each(|byte| *byte = 0xaa);
        words
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        self.random % limit
    }
}

fn site_id(function: u32, role: &Role) -> SiteId {
    SiteId(1 + function * 3 + ROLES.iter().position(|known| known == role).unwrap() as u32)
}

fn has_text(function: u32, role: &Role) -> bool {
    *role == Role::Entry && function % 4 == 1
}

fn capture(with_text: bool) -> Capture {
    let mut plan = Plan::default();
    let read = plan.add(Read::Word(Expr::Argument(0)));
    let half = |name: &str, bit_offset| {
        let shape = Shape::Int { size: 4, signed: true };
        Member { name: name.into(), bit_offset, bit_size: None, shape }
    };
    let mut shape = Shape::Struct([half("low", 0), half("high", 32)].into());
    if with_text {
        plan.add(Read::Text { address: Expr::Argument(0), limit: 256 });
        shape = Shape::CString;
    }
    let source = Source::Pieces(vec![Piece::Read { read, offset: 0, size: 8 }]);
    Capture { plan, args: vec![Field { name: "a".into(), shape, source }], ..Capture::default() }
}
