//! A simulated program knows its own call tree. The builder must recover it from the records.

use callscope_model::{Nanos, Selection};
use callscope_testkit::Script;
use callscope_tree::Filter;
use proptest::prelude::*;

use crate::pruning::at_end;
use crate::{HEAP, MAIN, lines, pruned_lines, seeded};

const NAMES: [&str; 4] = ["a", "b", "c", "trigger"];
const SIGNAL_STACKS: [u64; 2] = [HEAP - (1 << 32), MAIN + (1 << 32)];
const COROUTINE_STACK_SIZE: u64 = 1 << 16;

#[derive(Clone, Debug)]
enum Action {
    /// A call that has a frame of this size.
    Call(usize, u64),
    TailCall(usize),
    Return,
    /// Goes back to one of the frames of the stack, with or without a landing record.
    Jump(usize, bool),
    /// A handler that makes two nested calls, on the stack in use or on one of its own.
    Signal(Option<usize>),
    /// Resumes a coroutine, or goes back to the thread's own stack if in one.
    Switch(usize),
    /// Goes on in the other thread.
    OtherThread,
}

fn actions() -> impl Strategy<Value = Action> {
    let sizes = prop::sample::select(vec![16, 48, 400, 1008, 5000]);
    prop_oneof![
        6 => (0..NAMES.len(), sizes).prop_map(|(name, size)| Action::Call(name, size)),
        1 => (0..NAMES.len()).prop_map(Action::TailCall),
        5 => Just(Action::Return),
        1 => any::<(usize, bool)>().prop_map(|(frame, lands)| Action::Jump(frame, lands)),
        1 => prop::option::of(0..2usize).prop_map(Action::Signal),
        2 => (0..3usize).prop_map(Action::Switch),
        1 => Just(Action::OtherThread),
    ]
}

#[derive(Clone, Copy)]
struct Frame {
    name: &'static str,
    sp: u64,
    size: u64,
    /// Its index in `Program::events`.
    call: usize,
}

struct Expected {
    text: String,
    /// The call that it belongs to, and that call's parent.
    call: usize,
    parent: Option<usize>,
    time_ns: u64,
}

/// Stacks 0 and 1 are the threads' own, and the rest are coroutines'. Each starts with a frame
/// that never ends, so that a switch is to a known place.
struct Program {
    script: Script,
    stacks: [Vec<Frame>; 5],
    thread: usize,
    running: [usize; 2],
    events: Vec<Expected>,
}

impl Program {
    fn new(selection: Selection) -> Program {
        let script = Script::new(selection);
        let stacks = Default::default();
        let mut program =
            Program { script, stacks, thread: 0, running: [0, 1], events: Vec::new() };
        for thread in 0..2 {
            program.act(Action::OtherThread);
            program.enter("start", MAIN - (thread << 24), 64);
        }
        program
    }

    fn stack(&mut self) -> &mut Vec<Frame> {
        &mut self.stacks[self.running[self.thread]]
    }

    fn top(&mut self) -> Frame {
        *self.stack().last().unwrap()
    }

    fn enter(&mut self, name: &'static str, sp: u64, size: u64) {
        let call = self.events.len();
        let resumer = self.stacks[self.thread].last().copied();
        let parent = self.stack().last().copied().or(resumer).map(|frame| frame.call);
        let time_ns = self.script.call(name, sp, call as i64).now_ns;
        self.events.push(Expected { text: format!(">{name} {call}"), call, parent, time_ns });
        self.stack().push(Frame { name, sp, size, call });
    }

    fn call(&mut self, name: &'static str, size: u64) {
        let caller = self.top();
        self.enter(name, caller.sp - caller.size, size);
    }

    /// Ends frames at the time of the last record.
    fn end(&mut self, is_over: impl Fn(&Frame) -> bool, text: impl Fn(&str) -> String) {
        while let Some(Frame { name, call, .. }) = self.stack().pop_if(|frame| is_over(frame)) {
            let parent = self.events[call].parent;
            let time_ns = self.script.now_ns;
            self.events.push(Expected { text: text(name), call, parent, time_ns });
        }
    }

    fn ret(&mut self) {
        let Frame { name, sp, call, .. } = self.top();
        self.script.ret(name, sp, call as i64);
        self.end(|frame| frame.sp == sp, |name| format!("<{name} {call}"));
    }

    fn act(&mut self, action: Action) {
        let depth = self.stack().len();
        match action {
            Action::Call(name, size) if depth < 10 => self.call(NAMES[name], size),
            Action::TailCall(name) if depth > 1 => {
                let caller = self.top();
                self.script.tail(caller.name, caller.sp);
                self.enter(NAMES[name], caller.sp, caller.size);
            }
            Action::Return if depth > 1 => self.ret(),
            Action::Jump(frame, lands) => {
                let target = self.stack()[frame % depth];
                let sp = target.sp - target.size + 8;
                // With no landing, a line in the catching frame is the first sign of the jump.
                _ = if lands { self.script.land(sp) } else { self.script.hit("line", sp, 0) };
                self.end(|frame| frame.sp < sp, |name| format!("!{name}"));
            }
            Action::Signal(stack) => {
                let below = self.top().sp - self.top().size - 3000;
                self.enter("handler", stack.map_or(below, |stack| SIGNAL_STACKS[stack]), 32);
                self.call("a", 16);
                (0..2).for_each(|_| self.ret());
            }
            Action::Switch(coroutine) => self.switch(coroutine + 2),
            Action::OtherThread => {
                self.thread ^= 1;
                self.script.on(Script::PID + self.thread as u32);
            }
            _ => {}
        }
    }

    /// As `swapcontext`: the call returns when its stack is next resumed.
    fn switch(&mut self, coroutine: usize) {
        let target = if self.running[self.thread] == self.thread { coroutine } else { self.thread };
        if self.running.contains(&target) {
            return;
        }
        self.call("switch", 16);
        self.running[self.thread] = target;
        if self.stack().is_empty() {
            self.enter("start", HEAP - target as u64 * COROUTINE_STACK_SIZE, 64);
        } else {
            self.ret();
        }
    }

    /// The expected lines for the calls that pass a test. Ends at the very end have no set order,
    /// so they are left out.
    fn expected(&self, is_shown: impl Fn(usize) -> bool) -> Vec<String> {
        let line = |event: &Expected| {
            let ancestors = std::iter::successors(event.parent, |call| self.events[*call].parent);
            " ".repeat(ancestors.filter(|call| is_shown(*call)).count()) + &event.text
        };
        self.events.iter().filter(|event| is_shown(event.call)).map(line).collect()
    }

    #[track_caller]
    fn check(&self, expected: &[String]) {
        let mut found = lines(&self.script, Filter::default());
        found.retain(|line| !line.contains('@'));
        let at_end = found.split_off(expected.len().min(found.len()));
        assert_eq!(found, expected);
        assert!(at_end.iter().all(|line| line.contains('!')), "{at_end:?}");
    }
}

fn run(selection: Selection, actions: Vec<Action>, switches: bool) -> Program {
    let mut program = Program::new(selection);
    let is_allowed = |action: &Action| switches || !matches!(action, Action::Switch(_));
    actions.into_iter().filter(is_allowed).for_each(|action| program.act(action));
    program
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn pruning_changes_no_event(
        actions in prop::collection::vec(actions(), 0..200),
        switches: bool,
        triggered: bool,
        depth in prop::option::of(1..5u32),
        min_time_ns in prop::option::of(0..200u64),
        trigger_ns in prop::option::of(0..200u64),
    ) {
        // A coroutine whose calls are held back goes under whatever call has resumed it by the
        // time that they are let go.
        let is_depth_certain = !switches || min_time_ns.or(trigger_ns).is_none();
        let depth = if is_depth_certain { depth } else { None };
        let selection = Selection { triggered, depth, min_time: min_time_ns.map(Nanos) };
        let script = run(selection, actions, switches).script;
        let mut filter = Filter::default();
        if triggered && let Some(least) = trigger_ns {
            filter.deferred_triggers = at_end(move |call| call.duration > Some(Nanos(least)));
        }
        // Events are held back lane by lane, so only the order within a lane is certain.
        let [whole, pruned] = [lines, pruned_lines].map(|read| {
            let mut found = read(&script, filter.clone());
            if !is_depth_certain {
                found = found.iter().map(|line| line.trim().to_owned()).collect();
            }
            found.sort();
            found
        });
        assert_eq!(whole, pruned);
    }

    #[test]
    fn the_tree_is_recovered(actions in prop::collection::vec(actions(), 0..200)) {
        let program = run(Selection::default(), actions, true);
        program.check(&program.expected(|_| true));
    }

    #[test]
    fn a_writer_knows_the_same_open_frames(actions in prop::collection::vec(actions(), 0..200), plain: bool) {
        // Only without large frames and other stacks do whole runs take the fastest path.
        let is_plain = |action: &Action| {
            matches!(action, Action::Call(_, ..=400) | Action::TailCall(_) | Action::Return)
        };
        let actions = actions.into_iter().filter(|action| !plain || is_plain(action)).collect();
        crate::open_frames::check(&run(Selection::default(), actions, true).script);
    }

    #[test]
    fn triggers_and_depth_are_exact(actions in prop::collection::vec(actions(), 0..200), depth in 1..6usize) {
        let selection = Selection { triggered: true, depth: Some(depth as u32), min_time: None };
        let program = run(selection, actions, false);
        let mut expected = program.expected(|call| {
            let mut calls = std::iter::successors(Some(call), |call| program.events[*call].parent);
            calls.any(|call| program.events[call].text.starts_with(">trigger"))
        });
        expected.retain(|line| line.len() - line.trim_start().len() < depth);
        program.check(&expected);
    }

    #[test]
    fn short_calls_are_left_out(mut actions in prop::collection::vec(actions(), 0..200), least in 0..300u64) {
        // Calls are held back lane by lane, so only the order within a thread is certain.
        actions.retain(|action| !matches!(action, Action::OtherThread));
        actions.push(Action::Jump(0, true));
        let mut program = run(Selection { min_time: Some(Nanos(least)), ..Selection::default() }, actions, false);
        program.script.wait(least);
        let is_long = |call: usize| {
            let end = program.events[call + 1..].iter().find(|event| event.call == call);
            end.is_some_and(|end| end.time_ns - program.events[call].time_ns >= least)
        };
        let mut found = lines(&program.script, Filter::default());
        found.retain(|line| !line.contains('@') && !line.contains("start"));
        let expected = program.expected(is_long).into_iter().map(|line| format!(" {line}"));
        assert_eq!(found, Vec::from_iter(expected));
    }
}
