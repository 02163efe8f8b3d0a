//! Turns the kernel resolver's targets into sites.

use std::ffi::CString;
use std::io;
use std::sync::Arc;

use callscope_model::{
    Address, Capture, Consumer, Function, FunctionId, Ids, Item, ModuleBuild, Place, Reason,
    Refusal, Role, Site, Space, Target,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ProbeKind;
use crate::abi::MAX_SYSCALLS;
use crate::attach::Spot;
use crate::probes::{Failure, Placed, Probe};

/// `None` for the places that exist only in user space, and those that an awaited module, of which
/// these are the `builds`, has no name for.
pub fn spot_of(place: &Place, builds: &[Arc<ModuleBuild>]) -> Option<Spot> {
    let build_at = |address: u64| builds.iter().find(|build| build.addresses.contains(&address));
    match *place {
        Place::Call(ref call) => Some(match build_at(call.entry.0) {
            Some(build) => Spot::NamedFunction(build.name_of(call.entry.0)?.into()),
            None => Spot::Function(Address(call.entry.0)),
        }),
        Place::Point { address, .. } => Some(match build_at(address.0) {
            Some(build) => Spot::NamedInstruction(build.name_of(address.0)?.into()),
            None => Spot::Instruction(Address(address.0)),
        }),
        Place::Syscall { number } if (number as usize) < MAX_SYSCALLS => {
            Some(Spot::Syscall(number))
        }
        Place::Tracepoint { id, ref name, .. } => {
            Some(Spot::Tracepoint(id, CString::new(&**name).ok()?))
        }
        _ => None,
    }
}

pub fn refusal(function: &Function, reason: Reason, message: String, remedy: &str) -> Refusal {
    Refusal {
        function: function.name.to_string(),
        object: function.object.to_string(),
        reason,
        message,
        remedy: remedy.to_owned(),
    }
}

/// What one target became.
struct Defined {
    id: FunctionId,
    function: Arc<Function>,
    /// The entry or the hit.
    site: Arc<Site>,
    exit: Option<Arc<Site>>,
}

/// Every target that the trace has had, so that one that comes back keeps its ids.
#[derive(Default)]
pub struct KernelSites {
    defined: FxHashMap<Spot, Vec<Defined>>,
    /// Spots that the kernel refused. They are reported once and not tried again.
    refused: FxHashSet<Spot>,
}

impl KernelSites {
    /// Groups targets by spot, and sends the definitions of those that are new.
    pub fn define(
        &mut self,
        targets: Vec<Target>,
        builds: &[Arc<ModuleBuild>],
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> io::Result<Vec<Probe>> {
        let mut sites: FxHashMap<Spot, Vec<Placed>> = FxHashMap::default();
        for target in targets {
            let Some(spot) = spot_of(&target.place, builds) else { continue };
            if self.refused.contains(&spot) {
                continue;
            }
            let known = self.defined.entry(spot.clone()).or_default();
            let defined = match known.iter().position(|defined| defined.is(&target)) {
                Some(index) => &known[index],
                None => {
                    let defined = Defined::new(target, known, ids, consumer)?;
                    known.push_mut(defined)
                }
            };
            let sites = sites.entry(spot).or_default();
            sites.push(Placed::at(Arc::clone(&defined.site)));
            sites.extend(defined.exit.clone().map(Placed::at));
        }
        Ok(sites.into_iter().map(|(spot, sites)| Probe::new(spot, sites)).collect())
    }

    /// Explains a failure, as well as the kernel's error number allows.
    pub fn refuse(&mut self, spot: Spot, failure: &Failure) -> Refusal {
        let function = Arc::clone(&self.defined[&spot].last().expect("a target").function);
        let other_place = "probe its caller, or another line of it";
        let (reason, remedy) = match failure {
            Failure::Plan(_) => (Reason::BadCapture, "capture less"),
            // The module as it is loaded lacks the place: it is another build, or has freed its init
            // code. Kernels differ in the error. The place is tried again when modules change.
            Failure::Attach(error)
                if spot.kind() == ProbeKind::Awaited
                    && matches!(
                        error.raw_os_error(),
                        Some(libc::ENOENT | libc::EILSEQ | libc::EINVAL)
                    ) =>
            {
                let message = "it can be probed only once the module has been unloaded".to_owned();
                let remedy = "pause for a moment between rmmod and insmod";
                return refusal(&function, Reason::CallsMayBeMissed, message, remedy);
            }
            Failure::Attach(error) => {
                self.refused.insert(spot);
                match error.raw_os_error() {
                    Some(libc::EILSEQ) => (Reason::NotInstructionBoundary, other_place),
                    Some(libc::ENOENT) => (Reason::NotFound, "its code is no longer loaded"),
                    Some(libc::EINVAL | libc::EBUSY) => (Reason::UnsafeToProbe, other_place),
                    Some(libc::EPERM | libc::EACCES) => (Reason::Permission, "run as root"),
                    Some(libc::EMFILE) => (Reason::NoRoom, "probe less, or raise `ulimit -Hn`"),
                    _ => (Reason::Unsupported, other_place),
                }
            }
        };
        refusal(&function, reason, failure.to_string(), remedy)
    }

    /// How many functions have had a probe.
    pub fn probed(&self) -> u64 {
        let attached = self.defined.iter().filter(|(spot, _)| !self.refused.contains(spot));
        let functions = attached.flat_map(|(_, defined)| defined).map(|defined| defined.id);
        functions.collect::<FxHashSet<_>>().len() as u64
    }
}

impl Defined {
    /// `known` are the other targets at the same spot.
    fn new(
        target: Target,
        known: &[Defined],
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> io::Result<Defined> {
        let role = role_of(&target.place);
        let (id, function) = match known.iter().find(|known| *known.function == target.function) {
            Some(known) => (known.id, Arc::clone(&known.function)),
            None => {
                let id = ids.function();
                let function = Arc::new(target.function);
                consumer.accept(Item::Function(id, Arc::clone(&function)))?;
                (id, function)
            }
        };
        let mut define = |role, capture, layout| {
            let site = Arc::new(Site {
                id: ids.site(),
                role,
                space: Space::Kernel,
                function: Some(id),
                trigger: target.trigger,
                capture: Arc::new(capture),
                layout,
            });
            consumer.accept(Item::Site(Arc::clone(&site))).map(|()| site)
        };
        let site = define(role, target.capture, target.layout)?;
        let exit = (site.role == Role::Entry).then(|| {
            let capture = Capture { plan: function.exit.plan.clone(), ..Capture::default() };
            define(Role::Return, capture, Default::default())
        });
        let exit = exit.transpose()?;
        Ok(Defined { id, function, site, exit })
    }

    fn is(&self, target: &Target) -> bool {
        *self.function == target.function
            && *self.site.capture == target.capture
            && self.site.trigger == target.trigger
            && self.site.role == role_of(&target.place)
    }
}

fn role_of(place: &Place) -> Role {
    match place {
        Place::Point { file, line, inlined, .. } => {
            Role::Hit { file: file.clone(), line: *line, inlined: *inlined }
        }
        Place::Tracepoint { .. } => Role::Hit { file: None, line: None, inlined: false },
        _ => Role::Entry,
    }
}
