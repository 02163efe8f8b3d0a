//! vmlinux or one module, whether it is running or only a file.

use std::ffi::CStr;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use callscope_arch::Linux;
use callscope_elf::Elf;
use callscope_model::{Architecture, FileAddress, ModuleBuild, Reason};
use rustc_hash::FxHashSet;

use crate::btf::{Btf, Prototype};
use crate::debug::DebugInfo;
use crate::symbols::{Code, Symbols, VMLINUX};
use crate::system::System;
use crate::{Error, deny, reserved};

/// The sections of vmlinux that the kernel puts on the kprobe blacklist, by their labels.
const FORBIDDEN_SECTIONS: [(&str, &str); 3] = [
    ("__kprobes_text_start", "__kprobes_text_end"),
    ("__noinstr_text_start", "__noinstr_text_end"),
    ("__entry_text_start", "__entry_text_end"),
];

pub enum Origin {
    /// Addresses are those at run time.
    Running,
    /// A file that the user named, or that of a loaded module with its sections where they run.
    File(Arc<Elf>),
    /// The file of a module that the running kernel could load.
    Installed(Arc<Elf>),
    /// The file of a module that is probed wherever it may be loaded. Addresses are made up.
    Awaited(Arc<Elf>, Arc<ModuleBuild>),
}

impl Origin {
    pub fn file(&self) -> Option<&Arc<Elf>> {
        match self {
            Origin::Running => None,
            Origin::File(elf) | Origin::Installed(elf) | Origin::Awaited(elf, _) => Some(elf),
        }
    }

    /// Only an awaited module has one.
    pub fn build(&self) -> Option<&Arc<ModuleBuild>> {
        match self {
            Origin::Awaited(_, build) => Some(build),
            _ => None,
        }
    }
}

pub struct Image {
    pub name: Arc<str>,
    pub origin: Origin,
    pub symbols: Symbols,
    pub system: Arc<System>,
    /// For a module: the kernel that it belongs to, if that is known.
    pub base: Option<Arc<Image>>,
    cache: Cache,
}

/// What is read when it is first needed.
#[derive(Default)]
struct Cache {
    btf: OnceLock<Option<Arc<Btf>>>,
    debug: OnceLock<Result<DebugInfo, Error>>,
    traceable: OnceLock<Result<FxHashSet<u64>, Error>>,
    blacklist: OnceLock<Vec<Range<u64>>>,
    freed: OnceLock<Range<u64>>,
    per_cpu: OnceLock<Range<u64>>,
}

impl Image {
    /// vmlinux and then each of `modules`. Those in `known` are kept, with all that they have read.
    pub fn running<'a>(
        system: &Arc<System>,
        modules: impl Iterator<Item = &'a str> + Clone,
        known: &[Arc<Image>],
    ) -> Result<Vec<Arc<Image>>, Error> {
        let find = |name: &str| known.iter().find(|image| &*image.name == name).cloned();
        if let Some(all) = [VMLINUX].into_iter().chain(modules.clone()).map(find).collect() {
            return Ok(all);
        }
        let text = system.kallsyms()?;
        let mut tables = Symbols::from_kallsyms(&text);
        let mut image = |name: &str, base: Option<&Arc<Image>>| {
            find(name).unwrap_or_else(|| {
                let symbols = tables.remove(name).unwrap_or_default();
                Image::new(name, Origin::Running, symbols, system, base)
            })
        };
        let vmlinux = image(VMLINUX, None);
        let modules: Vec<_> = modules.map(|name| image(name, Some(&vmlinux))).collect();
        Ok([vmlinux].into_iter().chain(modules).collect())
    }

    /// A module that has just been loaded, from this file or else its installed one, if that is
    /// the same build.
    ///
    /// Its first calls are imminent, and this is far quicker than having the kernel list all of its
    /// symbols again.
    pub fn just_loaded(
        name: &str,
        file: Option<&Path>,
        vmlinux: &Arc<Image>,
    ) -> Option<Arc<Image>> {
        let system = &vmlinux.system;
        let path = file.map(Path::to_owned).or_else(|| system.installed().path(name))?;
        let elf = Elf::open_copy(&path, system.search()).ok()?;
        system.section_address(name, ".text").filter(|address| *address != 0)?;
        system.build_id(name).filter(|id| elf.build_id() == Some(id))?;
        let elf =
            Arc::new(elf.with_section_addresses(|section| system.section_address(name, section)));
        let symbols = Symbols::from_elf(&elf);
        Some(Image::new(name, Origin::File(elf), symbols, system, Some(vmlinux)))
    }

    pub fn new(
        name: &str,
        origin: Origin,
        symbols: Symbols,
        system: &Arc<System>,
        base: Option<&Arc<Image>>,
    ) -> Arc<Image> {
        let name = name.into();
        let system = system.clone();
        let base = base.cloned();
        Arc::new(Image { name, origin, symbols, system, base, cache: Cache::default() })
    }

    pub fn is_vmlinux(&self) -> bool {
        &*self.name == VMLINUX
    }

    /// The release of the kernel that it belongs to, as `uname -r` prints it.
    pub fn release(&self) -> String {
        let Origin::File(elf) = &self.origin else { return self.system.release() };
        let in_module = module_info(elf, "vermagic");
        let in_vmlinux = || {
            let banner = elf.bytes_from(FileAddress(self.symbols.address("linux_banner")?))?;
            CStr::from_bytes_until_nul(banner).ok()?.to_str().ok()?.strip_prefix("Linux version ")
        };
        let text = in_module.or_else(in_vmlinux).unwrap_or_default();
        text.split(' ').next().unwrap_or_default().to_owned()
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        match self.origin.file() {
            Some(elf) => elf.build_id().map(<[u8]>::to_vec),
            None => self.system.build_id(&self.name),
        }
    }

    /// The processor that its code is for.
    pub fn architecture(&self) -> Architecture {
        self.origin.file().map_or(Architecture::HOST, |elf| elf.architecture())
    }

    /// Where one of a module's sections is.
    pub fn section_address(&self, name: &str) -> Option<u64> {
        match self.origin.file() {
            Some(elf) => {
                Some(elf.sections().iter().find(|section| *section.name == *name)?.address.0)
            }
            None => self.system.section_address(&self.name, name),
        }
    }

    pub fn debug(&self) -> Result<&DebugInfo, Error> {
        self.cache.debug.get_or_init(|| DebugInfo::find(self)).as_ref().map_err(Error::clone)
    }

    pub fn btf(&self) -> Option<&Arc<Btf>> {
        let read = || {
            let bytes = match self.origin.file() {
                None => self.system.btf(&self.name)?,
                Some(elf) => elf.section(".BTF")?.data.to_vec(),
            };
            // From Linux 6.11, a module from outside the tree has its own extract of vmlinux's.
            if let Some(extract) = self.origin.file().and_then(|elf| elf.section(".BTF.base")) {
                let base = Btf::parse(extract.data.to_vec(), None)?;
                return Btf::parse(bytes, Some(Arc::new(base))).map(Arc::new);
            }
            let base = if self.is_vmlinux() { None } else { Some(self.base.as_ref()?.btf()?) };
            Btf::parse(bytes, base.cloned()).map(Arc::new)
        };
        self.cache.btf.get_or_init(read).as_ref()
    }

    /// BTF knows functions only by name, so it describes neither a clone nor one of several
    /// statics: it may hold the prototype of any of them.
    pub fn prototype(&self, code: &Code) -> Option<Prototype> {
        if code.is_clone() || self.symbols.named(&code.name).count() > 1 {
            return None;
        }
        self.btf()?.prototype(&code.name)
    }

    /// What return probes put in the place of a function's return address: the trampoline of
    /// kretprobes, and that of the function graph tracer, which multi links use from Linux 6.14.
    pub fn return_trampolines(&self) -> Vec<u64> {
        let named = |name| self.vmlinux().symbols.named(name);
        let all = named("arch_rethook_trampoline").chain(named("return_to_handler"));
        all.map(|code| code.range.start).collect()
    }

    /// Whether the address of one of its symbols is that of a per-CPU variable. No CPU's copy is
    /// there: each is a CPU's own offset away.
    pub fn is_per_cpu(&self, address: u64) -> bool {
        // Up to Linux 6.14 they count from zero.
        if address >> 63 == 0 {
            return true;
        }
        // Those of modules come after the kernel's own, well short of any module's other symbols.
        let end = if self.is_vmlinux() { "__per_cpu_end" } else { "_end" };
        let range = || self.vmlinux().symbols.between("__per_cpu_start", end).unwrap_or_default();
        let range = self.cache.per_cpu.get_or_init(range);
        range.start >> 63 == 1 && range.contains(&address)
    }

    fn vmlinux(&self) -> &Image {
        self.base.as_deref().unwrap_or(self)
    }

    /// Whether a function has an ftrace site.
    pub fn is_traceable(&self, code: &Code) -> Result<bool, Error> {
        Ok(self.traceable()?.contains(&code.range.start))
    }

    /// Code that the kernel throws away once it has booted, or has loaded the module.
    pub fn is_freed(&self, code: &Code) -> bool {
        // Its probes are in place while it loads.
        if self.origin.build().is_some() {
            return false;
        }
        let range = || {
            let mut sections = self.origin.file().into_iter().flat_map(|elf| elf.sections());
            let in_module = || sections.find(|section| &*section.name == ".init.text").map(unmoved);
            self.symbols.between("_sinittext", "_end").or_else(in_module).unwrap_or_default()
        };
        self.cache.freed.get_or_init(range).contains(&code.range.start)
    }

    /// Why no probe may go into this function, if none may. `named` is whether the user asked for
    /// it by name. `Err` if that cannot be found out.
    pub fn objection(&self, code: &Code, named: bool) -> Result<Option<Error>, Error> {
        let name = code.source_name();
        let address = code.range.start;
        let elsewhere = "probe one of its callers or callees instead";
        Ok(if self.is_freed(code) {
            let message = format!("{name} is init code, which the kernel frees once it has run");
            Some(Error::new(Reason::Unsupported, message, "probe what it calls instead"))
        } else if self.is_blacklisted(address) {
            let message = format!("{name} is on the kernel's kprobe blacklist");
            Some(Error::new(Reason::Blacklisted, message, elsewhere))
        } else if self.is_exit_code(address) && !self.is_traceable(code)? {
            let message =
                format!("{name} is marked __exit, and the kernel allows no probe in such code");
            let remedy = "what it calls is traced; to see the function itself, take off __exit";
            Some(Error::new(Reason::Notrace, message, remedy))
        } else if !self.is_traceable(code)? {
            let message = format!("{name} was built notrace, so the kernel allows no probe in it");
            Some(Error::new(Reason::Notrace, message, elsewhere))
        } else {
            deny::objection(name, named)
        })
    }

    fn is_exit_code(&self, address: u64) -> bool {
        let mut sections = self.origin.file().into_iter().flat_map(|elf| elf.sections());
        sections
            .any(|section| &*section.name == ".exit.text" && unmoved(section).contains(&address))
    }

    pub fn is_blacklisted(&self, address: u64) -> bool {
        let ranges = self.cache.blacklist.get_or_init(|| {
            let sections = FORBIDDEN_SECTIONS.map(|(start, end)| self.symbols.between(start, end));
            let mut ranges = match self.origin.file() {
                None => self.system.blacklist().to_vec(),
                Some(elf) => self.blacklist_in(elf),
            };
            ranges.extend(sections.into_iter().flatten());
            ranges.sort_by_key(|range| range.start);
            // Each range is stretched over those before it, so that only one need be tested.
            let mut end = 0;
            for range in &mut ranges {
                end = range.end.max(end);
                range.end = end;
            }
            ranges
        });
        let before = &ranges[..ranges.partition_point(|range| range.start <= address)];
        before.last().is_some_and(|range| address < range.end)
    }

    fn blacklist_in(&self, elf: &Elf) -> Vec<Range<u64>> {
        let listed = self.functions_in_table(elf, "_kprobe_blacklist", "kprobe_blacklist", 0);
        let forbidden = [".noinstr.text", ".kprobes.text"];
        let sections = elf.sections().iter().filter(|section| forbidden.contains(&&*section.name));
        listed.iter().map(|code| code.range.clone()).chain(sections.map(unmoved)).collect()
    }

    /// The start of each function that has an ftrace site.
    fn traceable(&self) -> Result<&FxHashSet<u64>, Error> {
        let find = || match self.origin.file() {
            None => Ok(self.match_in_order(self.system.traceable(&self.name)?)),
            Some(elf) => {
                let linux = Linux::of(elf.architecture());
                let lead = linux.ftrace_padding.len() as u64;
                let listed = self.functions_in_table(elf, linux.ftrace_section, "mcount_loc", lead);
                Ok(listed.iter().map(|code| code.range.start).collect())
            }
        };
        self.cache.traceable.get_or_init(find).as_ref().map_err(Error::clone)
    }

    /// The list is in order of address, which tells statics of one name apart.
    fn match_in_order(&self, names: &str) -> FxHashSet<u64> {
        let mut rest = self.symbols.code();
        let next = |name: &str| {
            let at = rest.iter().position(|code| *code.name == *name)?;
            let address = rest[at].range.start;
            rest = &rest[at + 1..];
            Some(address)
        };
        names.lines().filter_map(next).collect()
    }

    /// The functions that a table of addresses points into, with `lead` added to each.
    fn functions_in_table(&self, elf: &Elf, section: &str, label: &str, lead: u64) -> Vec<&Code> {
        let addresses = reserved::table(elf, section, label).1.as_chunks().0.iter();
        addresses
            .filter_map(|word| {
                self.symbols.at(u64::from_le_bytes(*word).wrapping_add(lead)).first()
            })
            .collect()
    }
}

/// One entry of what `modinfo` prints. `None` if the file is not a module.
pub fn module_info<'a>(elf: &'a Elf, key: &str) -> Option<&'a str> {
    let mut entries = elf.section(".modinfo")?.data.split(|byte| *byte == 0);
    entries.find_map(|entry| str::from_utf8(entry).ok()?.strip_prefix(key)?.strip_prefix('='))
}

/// The addresses of a section in an image that is read from its file.
fn unmoved(section: &callscope_elf::SectionHeader) -> Range<u64> {
    section.range().start.0..section.range().end.0
}
