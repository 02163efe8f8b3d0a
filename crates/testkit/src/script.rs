//! A made-up stream of records, for testing what reads one.

use std::collections::HashMap;
use std::sync::Arc;

use callscope_model::{
    BinaryOp, Capture, Cause, Consumer, Expr, Field, Finish, Function, FunctionId, Ids, Item,
    Layout, Nanos, Piece, Provider, Read, Reg, Role, Runtime, RuntimeFrame, Selection, Shape, Site,
    SiteId, Source, Space, Start, Thread, record,
};

enum Part {
    Item(Item<'static>),
    Records(Thread, Vec<u64>),
}

/// Every function takes a number `n` and returns one. The start of its name says what it is:
///
/// | Name | Function |
/// |---|---|
/// | `k_*` | in the kernel |
/// | `lib_*` | a library call |
/// | `trigger*` | a trigger |
/// | `failing*` | shown only if its result is negative |
pub struct Script {
    /// Whose records come next.
    pub thread: Thread,
    pub goroutine: Option<u64>,
    pub context: u16,
    pub return_address: u64,
    /// The time of the last record. Each record takes 10 ns.
    pub now_ns: u64,
    parts: Vec<Part>,
    ids: Ids,
    functions: HashMap<String, FunctionId>,
    sites: HashMap<(String, Role, bool), SiteId>,
}

impl Default for Script {
    fn default() -> Script {
        Script::new(Selection::default())
    }
}

impl Script {
    /// The process of every thread, and the first thread.
    pub const PID: u32 = 100;

    pub fn new(selection: Selection) -> Script {
        let start =
            Item::Start(Arc::new(Start { host: "host".into(), selection, ..Start::default() }));
        let mut script = Script {
            thread: Thread { pid: Script::PID, tid: Script::PID },
            goroutine: None,
            context: 0,
            return_address: 0,
            now_ns: 0,
            parts: vec![Part::Item(start)],
            ids: Ids::default(),
            functions: HashMap::new(),
            sites: HashMap::new(),
        };
        script.name_thread(Script::PID, "prog");
        script
    }

    pub fn item(&mut self, item: Item<'static>) -> &mut Script {
        self.parts.push(Part::Item(item));
        self
    }

    /// Starts a thread, and goes on in it.
    pub fn name_thread(&mut self, tid: u32, comm: &'static str) -> &mut Script {
        let thread = self.on(tid).thread;
        self.item(Item::Named { thread, comm })
    }

    pub fn on(&mut self, tid: u32) -> &mut Script {
        self.thread.tid = tid;
        self
    }

    pub fn wait(&mut self, ns: u64) -> &mut Script {
        self.now_ns += ns;
        self
    }

    pub fn call(&mut self, name: &str, sp: u64, n: i64) -> &mut Script {
        let role = if name.starts_with("lib_") { Role::LibraryCall } else { Role::Entry };
        self.record(role, name, sp, n)
    }

    /// With an empty name, this is a hidden exit.
    pub fn ret(&mut self, name: &str, sp: u64, result: i64) -> &mut Script {
        self.record(Role::Return, name, sp, result)
    }

    /// A call and its return, with `n` as both the argument and the result.
    pub fn leaf(&mut self, name: &str, sp: u64, n: i64) -> &mut Script {
        self.call(name, sp, n).ret(name, sp, n)
    }

    pub fn tail(&mut self, name: &str, sp: u64) -> &mut Script {
        self.record(Role::Tail, name, sp, 0)
    }

    pub fn land(&mut self, sp: u64) -> &mut Script {
        self.record(Role::Landing, "", sp, 0)
    }

    pub fn hit(&mut self, name: &str, sp: u64, n: i64) -> &mut Script {
        let file = Some("/src/main.c".into());
        self.record(Role::Hit { file, line: Some(7), inlined: false }, name, sp, n)
    }

    pub fn end_thread(&mut self) -> &mut Script {
        self.item(Item::Ended {
            thread: self.thread,
            time: Nanos(self.now_ns),
            cause: Cause::Unknown,
        })
    }

    pub fn lose(&mut self, count: u64) -> &mut Script {
        self.item(Item::Lost { thread: self.thread, time: Nanos(self.now_ns), count })
    }

    pub fn record(&mut self, role: Role, name: &str, sp: u64, n: i64) -> &mut Script {
        let site = self.site(role, name);
        self.now_ns += 10;
        // Go's stacks move, so its real stack pointer means nothing.
        let real_sp = if self.goroutine.is_some() { self.now_ns * 7919 % 65_536 } else { sp };
        let payload =
            [n as u64, (n < 0).into(), self.return_address, self.goroutine.unwrap_or(0), sp];
        let header = record::header(site, record::HEADER_WORDS + payload.len(), self.context);
        self.words([header, self.now_ns, real_sp].into_iter().chain(payload))
    }

    /// Adds words to the thread's records, whether they make sense or not.
    pub fn words(&mut self, new: impl IntoIterator<Item = u64>) -> &mut Script {
        match self.parts.last_mut() {
            Some(Part::Records(thread, words)) if *thread == self.thread => words.extend(new),
            _ => self.parts.push(Part::Records(self.thread, Vec::from_iter(new))),
        }
        self
    }

    /// The id of a site, which is defined if it is new.
    pub fn site(&mut self, role: Role, name: &str) -> SiteId {
        let key = (name.to_owned(), role.clone(), self.goroutine.is_some());
        if let Some(id) = self.sites.get(&key) {
            return *id;
        }
        let mut capture = capture();
        capture.args.push(number("n"));
        let runtime =
            self.goroutine.map(|_| RuntimeFrame { runtime: Runtime::Go, lane: 3, key: 4 });
        let site = Site {
            id: self.ids.site(),
            role,
            space: space(name),
            trigger: name.starts_with("trigger"),
            capture: capture.into(),
            layout: Layout { return_address: Some(2), runtime, ..Layout::default() },
            function: (!name.is_empty()).then(|| self.function(name)),
        };
        let id = *self.sites.entry(key).or_insert(site.id);
        self.item(Item::Site(site.into()));
        id
    }

    fn function(&mut self, name: &str) -> FunctionId {
        if let Some(id) = self.functions.get(name) {
            return *id;
        }
        let mut result = number("");
        if space(name) == Space::Kernel {
            result.shape = Shape::OrErrno { size: 8, otherwise: result.shape.into() };
        }
        let keep_if = name.starts_with("failing").then_some(1);
        let function = Function {
            name: name.into(),
            object: if space(name) == Space::User { "prog" } else { "vmlinux" }.into(),
            provider: if space(name) == Space::User { Provider::User } else { Provider::Kernel },
            space: space(name),
            file: Some("/src/main.c".into()),
            line: Some(3),
            exit: Capture { value: Some(result), keep_if, ..capture() },
        };
        let id = *self.functions.entry(name.to_owned()).or_insert(self.ids.function());
        self.item(Item::Function(id, Arc::new(function)));
        id
    }

    /// Gives the stream to a consumer, at most `batch` records at a time, calling `between` after
    /// each batch.
    pub fn play_in_batches<C: Consumer>(
        &self,
        consumer: &mut C,
        batch: usize,
        between: fn(&mut C),
    ) {
        const RECORD_WORDS: usize = 8;
        for part in &self.parts {
            match part {
                Part::Item(item) => consumer.accept(item.clone()).expect("accepted"),
                Part::Records(thread, words) => {
                    for words in words.chunks(batch * RECORD_WORDS) {
                        consumer
                            .accept(Item::Records { thread: *thread, words })
                            .expect("accepted");
                        between(consumer);
                    }
                }
            }
        }
        let probed = self.functions.len() as u64;
        let finish = Item::Finish(Finish {
            time: Nanos(self.now_ns),
            probed,
            probe_cost: Nanos(2),
            ..Finish::default()
        });
        consumer.accept(finish).expect("accepted");
    }

    pub fn play(&self, consumer: &mut impl Consumer) {
        self.play_in_batches(consumer, 1000, |_| {});
    }
}

fn space(name: &str) -> Space {
    if name.starts_with("k_") { Space::Kernel } else { Space::User }
}

/// Five words: the number, whether it is negative, the return address, a goroutine and its frame.
fn capture() -> Capture {
    let negative = Expr::binary(BinaryOp::LtSigned, Expr::Result(0), Expr::Const(0));
    let [n, return_address, goroutine, frame] =
        [Expr::Result(0), Expr::Reg(Reg(3)), Expr::Reg(Reg(14)), Expr::StackPointer];
    let mut capture = Capture::default();
    capture.plan.reads = [n, negative, return_address, goroutine, frame].map(Read::Word).into();
    capture
}

fn number(name: &str) -> Field {
    let source = Source::Pieces(vec![Piece::Read { read: 0, offset: 0, size: 8 }]);
    Field { name: name.into(), shape: Shape::Int { size: 8, signed: true }, source }
}
