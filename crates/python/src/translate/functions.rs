//! The functions that code objects stand for, and the sites that are made up for their records.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{
    Capture, Cause, Consumer, Expr, Field, Function, FunctionId, Ids, Item, Layout, Piece, Plan,
    Provider, Read, Reason, Role, Runtime, RuntimeFrame, Shape, Site, SiteId, Source, Space,
    dynamic,
};
use rustc_hash::FxHashMap;

use crate::raw::{MOST_PARAMETERS, Words};
use crate::wishes::{Verdict, Wishes};

/// `CO_FAST_CELL`, among the kinds of a code object's locals.
const IN_CELL: u8 = 0x40;
/// A record's reads are its lane, its key, its values and perhaps their heap.
const FRAME: RuntimeFrame = RuntimeFrame { runtime: Runtime::Python, lane: 0, key: 1 };
const FIRST_VALUE: usize = 2;

/// What a code object says of itself.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Description {
    name: String,
    module: String,
    file: String,
    line: u32,
    pub parameters: Vec<Parameter>,
    /// How many more it has.
    unread: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Parameter {
    pub name: String,
    pub is_in_cell: bool,
}

impl Description {
    pub fn read(words: &mut Words<'_>) -> Option<Description> {
        let unknown = || "?".to_owned();
        let line = words.word()? as u32;
        let name = words.name()?.unwrap_or_else(unknown);
        let file = words.name()?.unwrap_or_else(unknown);
        let module = match (words.name()?.as_deref(), words.name()?) {
            (Some("__name__"), Some(module)) => module,
            // `namedtuple` makes each constructor with globals that start so.
            (Some("_tuple_new"), _) => "collections".to_owned(),
            // Other code that was run with globals of its own has only its file.
            _ => file.rsplit('/').next().unwrap_or_default().trim_end_matches(".py").to_owned(),
        };
        let (kinds, _) = words.copied()?;
        let count = words.word()?;
        let mut parameters = Vec::new();
        for index in 0..count.min(MOST_PARAMETERS.into()) as usize {
            let name = words.name()?.unwrap_or_else(unknown);
            parameters.push(Parameter { name, is_in_cell: kinds.get(index)? & IN_CELL != 0 });
        }
        let unread = count - parameters.len() as u64;
        Some(Description { name, module, file, line, parameters, unread })
    }
}

/// Which of a function's sites a record is of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Call,
    Resumption,
    Return,
    Unwind,
}

/// A Python function. It is defined in the stream when its first call is shown.
pub(super) struct PythonFunction {
    pub description: Description,
    function: Arc<Function>,
    pub verdict: RefCell<Verdict>,
    id: OnceCell<FunctionId>,
    /// By kind, by whether it is a trigger, and by whether its records have a heap.
    sites: [[[Cell<Option<SiteId>>; 2]; 2]; 4],
}

impl PythonFunction {
    fn new(description: Description) -> PythonFunction {
        let exit = Capture { plan: plan(1, true), value: Some(field("", 0)), ..Capture::default() };
        let function = Function {
            name: description.name.as_str().into(),
            object: description.module.as_str().into(),
            provider: Provider::Python,
            space: Space::User,
            file: Some(description.file.as_str().into()),
            line: Some(description.line),
            exit,
        };
        PythonFunction {
            description,
            function: function.into(),
            verdict: RefCell::default(),
            id: OnceCell::new(),
            sites: Default::default(),
        }
    }

    /// The site for a record, which is defined if it is new.
    #[inline]
    pub fn site(
        &self,
        kind: Kind,
        is_trigger: bool,
        has_heap: bool,
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<SiteId> {
        let known = &self.sites[kind as usize][usize::from(is_trigger)][usize::from(has_heap)];
        if let Some(id) = known.get() {
            return Ok(id);
        }
        let id = self.define_site(kind, is_trigger, has_heap, ids, out)?;
        known.set(Some(id));
        Ok(id)
    }

    #[cold]
    fn define_site(
        &self,
        kind: Kind,
        trigger: bool,
        has_heap: bool,
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<SiteId> {
        if self.id.get().is_none() {
            let id = *self.id.get_or_init(|| ids.function());
            out.accept(Item::Function(id, self.function.clone()))?;
        }
        let (role, values, args) = match kind {
            Kind::Call => (Role::Entry, self.description.parameters.len(), self.parameters()),
            Kind::Resumption => (Role::Entry, 1, vec![field(dynamic::RESUMED, 0)]),
            Kind::Return => (Role::Return, 1, Vec::new()),
            Kind::Unwind => (Role::Return, 1, vec![field(dynamic::EXCEPTION, 0)]),
        };
        let jump = (kind == Kind::Unwind).then_some(Cause::Exception);
        let site = Site {
            id: ids.site(),
            role,
            space: Space::User,
            function: self.id.get().copied(),
            trigger,
            capture: Capture { plan: plan(values, has_heap), args, ..Capture::default() }.into(),
            layout: Layout { runtime: Some(FRAME), jump, ..Layout::default() },
        };
        let id = site.id;
        out.accept(Item::Site(site.into()))?;
        Ok(id)
    }

    fn parameters(&self) -> Vec<Field> {
        let Description { parameters, unread, .. } = &self.description;
        let numbered = parameters.iter().enumerate();
        let mut fields: Vec<Field> = numbered.map(|(index, it)| field(&it.name, index)).collect();
        if *unread > 0 {
            let why = format!("{unread} more: only {MOST_PARAMETERS} parameters are read");
            fields.push(Field { source: Source::Unavailable(why.into()), ..field("…", 0) });
        }
        fields
    }
}

/// No engine runs these reads. They only have to differ, as they are found by equality.
fn plan(values: usize, has_heap: bool) -> Plan {
    let words = (0..FIRST_VALUE + values).map(|index| Read::Word(Expr::Const(index as u64)));
    let mut plan = Plan { reads: words.collect(), ..Plan::default() };
    if has_heap {
        plan.add(dynamic::heap_read());
    }
    plan
}

fn field(name: &str, index: usize) -> Field {
    let word = Piece::Read { read: FIRST_VALUE + index, offset: 0, size: 8 };
    Field { name: name.into(), shape: Shape::Dynamic, source: Source::Pieces(vec![word]) }
}

/// All the functions that have been described, in any process.
#[derive(Default)]
pub(super) struct Functions {
    known: FxHashMap<Description, Rc<PythonFunction>>,
    pub wishes: Wishes,
}

impl Functions {
    pub fn of(
        &mut self,
        description: Description,
        out: &mut dyn Consumer,
    ) -> io::Result<Rc<PythonFunction>> {
        if let Some(known) = self.known.get(&description) {
            return Ok(known.clone());
        }
        let function = Rc::new(PythonFunction::new(description.clone()));
        function.verdict.replace(self.wishes.judge(&function.function));
        report_unknown_names(&function, out)?;
        self.known.insert(description, function.clone());
        Ok(function)
    }

    pub fn switch(&mut self, wishes: Wishes) {
        self.wishes = wishes;
        for function in self.known.values() {
            function.verdict.replace(self.wishes.judge(&function.function));
        }
    }

    /// How many have been defined in the stream.
    pub fn defined(&self) -> u64 {
        self.known.values().filter(|function| function.id.get().is_some()).count() as u64
    }
}

/// A condition on a name that is no parameter never holds. For a glob, that is no mistake.
fn report_unknown_names(function: &PythonFunction, out: &mut dyn Consumer) -> io::Result<()> {
    let Description { name, parameters, .. } = &function.description;
    let names: Vec<&str> = parameters.iter().map(|it| it.name.as_str()).collect();
    for wish in function.verdict.borrow().wishes.iter().filter(|wish| !wish.spec.is_glob()) {
        if wish.condition.as_ref().is_some_and(|condition| !condition.uses_only(&names)) {
            let function = format!("{name}({})", names.join(", "));
            let message =
                format!("`{}` tests a name that is no parameter of {function}", wish.spec);
            let remedy = "a condition can test the arguments, `$retval` and `$duration`";
            out.accept(Item::Skipped(wish.refuse(Reason::BadCapture, message, remedy).into()))?;
        }
    }
    Ok(())
}
