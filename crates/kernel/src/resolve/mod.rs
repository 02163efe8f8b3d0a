//! Turns a request into targets.

mod beneath;
mod events;
mod functions;
mod inlined;

use callscope_model::{Reason, Refusal, Target};
use callscope_probe::{Provider, Request, Spec};

use crate::probed::Probed;
use crate::{Error, Kernel, captures};

/// Each single kprobe takes the kernel milliseconds to place, and far longer to remove.
const MOST_SINGLE_KPROBES: usize = 3000;

/// What the engine can attach.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The kernel has multi links, which take thousands of functions at once.
    pub multi: bool,
    /// The most functions for whose return hooks multi links have memory, if there is a limit.
    pub most_functions: Option<usize>,
}

/// What a request comes to.
#[derive(Clone, Debug, Default)]
pub struct Resolution {
    /// What is to be probed.
    pub targets: Vec<Target>,
    /// What matched, but cannot be probed.
    pub refusals: Vec<Refusal>,
    /// What the user should know about the coverage.
    pub notes: Vec<String>,
    /// Some values may be code addresses, which need [`Kernel::symbols`] for their names.
    pub names_code: bool,
}

/// One spec that matches a place.
#[derive(Clone, Copy)]
struct Wish<'a> {
    spec: &'a Spec,
    trigger: bool,
}

pub(crate) struct Resolver<'a> {
    kernel: &'a Kernel,
    request: &'a Request,
    limits: Limits,
    resolution: Resolution,
    unmatched: Vec<Refusal>,
}

impl<'a> Resolver<'a> {
    pub fn new(kernel: &'a Kernel, request: &'a Request, limits: Limits) -> Resolver<'a> {
        Resolver { kernel, request, limits, resolution: <_>::default(), unmatched: Vec::new() }
    }

    /// Also gives the reasons why whole specs have no target.
    pub fn run(mut self) -> Result<(Resolution, Vec<Refusal>), Error> {
        self.events(Provider::Syscall)?;
        self.events(Provider::Tracepoint)?;
        self.functions()?;
        let mut specs = self.request.probes.iter().chain(&self.request.triggers);
        let user_side = self.request.default_set || specs.any(|s| s.provider.is_user());
        if self.resolution.targets.is_empty() && self.unmatched.is_empty() && !user_side {
            self.unmatched.extend(self.resolution.refusals.first().cloned());
        }
        self.resolution.names_code = self.resolution.targets.iter().any(Target::names_code);
        Ok((self.resolution, self.unmatched))
    }

    fn wishes(&self, provider: Provider) -> Vec<Wish<'a>> {
        let wish = |trigger| move |spec| Wish { spec, trigger };
        let triggers = self.request.triggers.iter().map(wish(true));
        let all = triggers.chain(self.request.probes.iter().map(wish(false)));
        all.filter(|wish| wish.spec.provider == provider).collect()
    }

    fn excludes(&self, provider: Provider) -> impl Iterator<Item = &'a Spec> + use<'a> {
        self.request.excludes.iter().filter(move |spec| spec.provider == provider)
    }

    /// Makes the targets of places, each of which comes with the specs that ask for it.
    fn add<'b>(&mut self, places: impl Iterator<Item = (Probed<'b>, Vec<Wish<'a>>)>) {
        let mut with_values = Vec::new();
        for (probed, wishes) in places {
            let specs = |trigger| -> Vec<_> {
                wishes.iter().filter(|wish| wish.trigger == trigger).map(|wish| wish.spec).collect()
            };
            let (targets, errors) = probed.compile(&specs(false), &specs(true));
            self.resolution.targets.extend(targets);
            if wishes.iter().any(|wish| wish.spec.reads_values()) {
                with_values.push((probed, wishes, errors));
            }
        }
        for spec in
            self.request.probes.iter().chain(&self.request.triggers).filter(|s| s.reads_values())
        {
            let is_own = |other: &Spec| std::ptr::eq(spec, other);
            let own =
                with_values.iter().filter(|(_, wishes, _)| wishes.iter().any(|w| is_own(w.spec)));
            let places: Vec<_> = own.clone().map(|(probed, ..)| probed).collect();
            let errors = own.flat_map(|(.., errors)| errors).filter(|(failed, _)| is_own(failed));
            let errors: Vec<_> = errors.map(|(_, refusal)| refusal.clone()).collect();
            match captures::check(spec, &places) {
                Err(refusal) => self.unmatched.push(refusal),
                Ok(()) if errors.len() == places.len() => {
                    self.unmatched.extend(errors.into_iter().next())
                }
                Ok(()) => self.resolution.refusals.extend(errors),
            }
        }
    }

    /// Lines take a single kprobe each on any kernel.
    fn check_count(&self, functions: usize, points: usize) -> Result<(), Error> {
        if points > MOST_SINGLE_KPROBES {
            return Err(Error::new(
                Reason::Unsupported,
                format!(
                    "{points} lines and inlined calls are too many to probe at once (the limit is {MOST_SINGLE_KPROBES})"
                ),
                "narrow the probe to a module with MODULE!, or probe lines of the callers",
            ));
        }
        if self.limits.multi
            && let Some(most) = self.limits.most_functions
            && functions > most
        {
            return Err(Error::new(
                Reason::Unsupported,
                format!(
                    "{functions} functions are too many for this kernel, whose return probes take \
                     memory for each pair of possible CPUs (the limit on this machine is {most})"
                ),
                "narrow the probe to a module or a prefix, boot with fewer CPUs \
                 (possible_cpus=N), or use Linux 6.14 or later",
            ));
        }
        if self.limits.multi || functions + points <= MOST_SINGLE_KPROBES {
            return Ok(());
        }
        Err(Error::new(
            Reason::Unsupported,
            format!(
                "{functions} functions are too many for this kernel, which has no multi links and so \
                 takes them one at a time (the limit is {MOST_SINGLE_KPROBES})"
            ),
            "narrow the probe to a module or a prefix, such as 'kernel:ext4!*' or 'kernel:vfs_*', \
             or use a kernel built with CONFIG_FPROBE",
        ))
    }
}

/// The functions of awaited modules take single kprobes on any kernel.
fn check_awaited_count(functions: usize) -> Result<(), Error> {
    if functions <= MOST_SINGLE_KPROBES {
        return Ok(());
    }
    Err(Error::new(
        Reason::Unsupported,
        format!(
            "{functions} functions are too many for probes that wait for a module (the limit is \
             {MOST_SINGLE_KPROBES})"
        ),
        "narrow the probe to a prefix, or load the module first and name it without its path",
    ))
}

fn not_a_trigger() -> Error {
    let message = "a line or a tracepoint has no end, so it cannot be a trigger";
    Error::new(Reason::Unsupported, message, "use a function or a syscall as the trigger")
}
