//! What syscalls and tracepoints have in common.

use callscope_model::{Capture, Function, Layout, Place, Reason, Refusal, Space, Target};
use callscope_probe::capture::Variable;
use callscope_probe::{Pattern, Provider, Spec, did_you_mean, nearest_names};

use crate::declared::Declared;
use crate::{Error, Kernel, syscall, tracepoint};

/// A place that the kernel itself offers to tracers, with a fixed list of values.
pub trait Event {
    fn name(&self) -> String;

    fn object(&self) -> &'static str;

    fn place(&self) -> Place;

    fn signature(&self) -> String;

    /// What is shown unless the user asks for more: at the entry, and at the return.
    fn captures(&self) -> (Capture, Capture);

    /// What the user's captures and conditions can name.
    fn variables(&self, types: &mut Declared) -> Vec<Variable>;

    /// The names that it prints for numbers, which conditions may use too.
    fn constants(&self) -> Vec<(u64, Box<str>)> {
        Vec::new()
    }

    fn target(&self) -> Target {
        let (capture, exit) = self.captures();
        let name = self.name().into();
        let object = self.object().into();
        let provider = match self.place() {
            Place::Syscall { .. } => Provider::Syscall,
            _ => Provider::Tracepoint,
        };
        let function =
            Function { name, object, provider, space: Space::Kernel, file: None, line: None, exit };
        Target { function, place: self.place(), trigger: false, capture, layout: Layout::default() }
    }
}

/// The names of the syscalls or of the tracepoints, according to the provider.
pub struct Catalogue<'a> {
    kernel: &'a Kernel,
    provider: Provider,
    names: Vec<String>,
}

impl<'a> Catalogue<'a> {
    pub fn read(kernel: &'a Kernel, provider: Provider) -> Result<Catalogue<'a>, Error> {
        let names = match provider {
            Provider::Tracepoint => {
                kernel.system.tracepoints()?.lines().map(str::to_owned).collect()
            }
            _ => syscall::ALL.iter().map(|syscall| syscall.name.to_owned()).collect(),
        };
        Ok(Catalogue { kernel, provider, names })
    }

    pub fn object(provider: Provider) -> &'static str {
        if provider == Provider::Tracepoint { tracepoint::OBJECT } else { syscall::OBJECT }
    }

    pub fn matching(&self, spec: &Spec) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str).filter(|name| names_event(spec, name))
    }

    /// The event with one of this catalogue's names.
    pub fn event(&self, name: &str) -> Result<Box<dyn Event>, Error> {
        if let Some(syscall) = syscall::ALL.iter().find(|syscall| syscall.name == name) {
            return Ok(Box::new(syscall.clone()));
        }
        let (category, event) = name.split_once(':').unwrap_or_default();
        let tracepoint = self.kernel.tracepoint(category, event)?.ok_or_else(|| {
            let message = format!("the format that tracefs gives for {name} is not understood");
            Error::new(Reason::Unsupported, message, "probe the function that fires it instead")
        })?;
        Ok(Box::new(tracepoint))
    }

    /// Why `spec` matches nothing.
    pub fn missing(&self, spec: &Spec) -> Refusal {
        let subject = spec.subject();
        let object = Catalogue::object(self.provider);
        let bare = subject.strip_prefix("sys_").unwrap_or(subject);
        let remedy = did_you_mean(&nearest_names(bare, &self.names))
            .unwrap_or_else(|| format!("`callscope list '{object}:*'` shows them all"));
        let message = format!("no {object} matches {subject}");
        Error::new(Reason::NotFound, message, remedy).about(subject, object)
    }
}

/// A tracepoint's category may be left out.
pub fn names_event(spec: &Spec, name: &str) -> bool {
    let matches = |pattern: &Pattern| {
        let short = name.split_once(':').filter(|_| !pattern.as_str().contains(':'));
        pattern.matches(short.map_or(name, |(_, event)| event))
    };
    spec.function.as_ref().is_some_and(matches)
}
