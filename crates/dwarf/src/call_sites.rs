//! What a register held when its function was entered, recovered from the caller.
//!
//! A call site can say how to compute an argument from what the call leaves intact. The return
//! address tells which site made the call, so the probe compares it with each in turn.

use std::sync::Arc;

use callscope_arch::LONGEST_DIRECT_CALL;
use callscope_model::FileAddress;
use gimli::constants as c;
use gimli::{AttributeValue, DwAt, DwTag, Register};

use crate::die::Die;
use crate::dwarf::Dwarf;
use crate::expression::Program;
use crate::function::{CallSite, Subprogram};
use crate::units::Unit;

/// No expression has room for more calls than this.
const MAX_CALLS: usize = 32;
/// How many functions are looked at to rule out a cycle of tail calls.
const MAX_TAIL_CALLEES: usize = 16;

/// How one call computes an argument.
pub(crate) struct Passed<'a> {
    pub return_address: FileAddress,
    /// The entry that `value` is an attribute of.
    pub parameter: Die<'a>,
    /// In terms of the caller's frame.
    pub value: Program,
}

fn is_call_site(tag: DwTag) -> bool {
    matches!(tag, c::DW_TAG_call_site | c::DW_TAG_GNU_call_site)
}

fn call_sites<'a>(within: &Die<'a>) -> impl Iterator<Item = Die<'a>> {
    let steps = within.walk().filter(|step| is_call_site(step.tag()));
    steps.filter_map(|step| Die::read(within.units, within.unit, step.offset))
}

fn is_tail_call(site: &Die) -> bool {
    site.flag(c::DW_AT_call_tail_call) || site.flag(c::DW_AT_GNU_tail_call)
}

fn program(die: &Die, name: DwAt) -> Option<Program> {
    let AttributeValue::Exprloc(expression) = die.value(name)? else { return None };
    Program::parse(expression, die.unit.part.raw.encoding()).ok()
}

impl Dwarf {
    /// What the calls in a function's own unit pass it in a register, as far as they say.
    pub(crate) fn passed(&self, function: &Subprogram, register: Register) -> Vec<Passed<'_>> {
        let Some(unit) = self.units.get(function.die.unit) else { return Vec::new() };
        let sites = self.call_sites.get(unit.index, || self.direct_calls(unit));
        let first = sites.partition_point(|site| site.callee < function.entry);
        let own = sites[first..].iter().take_while(|site| site.callee == function.entry);
        let is_wanted = |parameter: &Die| {
            program(parameter, c::DW_AT_location).and_then(|p| p.as_register()) == Some(register)
        };
        let passed = |site: &CallSite| {
            let parameter =
                Die::read(&self.units, unit, site.offset)?.children().find(is_wanted)?;
            let value = program(&parameter, c::DW_AT_call_value)
                .or_else(|| program(&parameter, c::DW_AT_GNU_call_site_value))?;
            Some(Passed { return_address: site.return_address, parameter, value })
        };
        own.filter_map(passed).take(MAX_CALLS).collect()
    }

    /// The machine code names the callee, as the debug info does not tell a function's clones apart.
    fn direct_calls(&self, unit: &Unit) -> Arc<[CallSite]> {
        let direct = |site: Die| {
            let return_address =
                site.address(c::DW_AT_call_return_pc).or_else(|| site.address(c::DW_AT_low_pc))?;
            let before = self.elf.bytes_from(return_address - LONGEST_DIRECT_CALL as u64)?;
            let callee = (self.registers.direct_callee)(before.first_chunk()?, return_address)?;
            Some(CallSite { callee, return_address, offset: site.id().offset() })
        };
        let root = unit.root(&self.units);
        let mut sites: Vec<_> = root.iter().flat_map(call_sites).filter_map(direct).collect();
        sites.sort_unstable();
        sites.into()
    }

    /// False if tail calls may lead from the function back to itself. It could then run under a
    /// site's return address with other arguments than that site passed.
    pub(crate) fn is_entered_by_its_caller(&self, function: &Subprogram) -> bool {
        self.never_reentered.get(function.entry, || {
            let mut reached = vec![function.entry];
            let mut next = 0;
            while let Some(&address) = reached.get(next) {
                let Some(callees) = self.tail_callees(address) else { return false };
                if callees.contains(&function.entry) || reached.len() > MAX_TAIL_CALLEES {
                    return false;
                }
                for callee in callees {
                    if !reached.contains(&callee) {
                        reached.push(callee);
                    }
                }
                next += 1;
            }
            true
        })
    }

    /// What the function at an address may jump to. `None` if that is not known.
    fn tail_callees(&self, address: FileAddress) -> Option<Vec<FileAddress>> {
        const COMPLETE: [DwAt; 4] = [
            c::DW_AT_call_all_calls,
            c::DW_AT_call_all_tail_calls,
            c::DW_AT_GNU_all_call_sites,
            c::DW_AT_GNU_all_tail_call_sites,
        ];
        let function = self.function_die(address)?;
        COMPLETE.iter().find(|name| function.flag(**name))?;
        let mut callees = Vec::new();
        for site in call_sites(&function).filter(is_tail_call) {
            let origin = site.follow(c::DW_AT_call_origin);
            let callee = origin.or_else(|| site.follow(c::DW_AT_abstract_origin))?.lineage();
            let mut copies: Vec<FileAddress> =
                callee.own().ranges().iter().take(1).map(|r| r.start).collect();
            if copies.is_empty() {
                let name = callee.linkage_name().or_else(|| callee.text(c::DW_AT_name))?;
                copies.extend(self.elf.symbols_named(&name).map(|symbol| symbol.address));
            }
            if copies.is_empty() {
                return None;
            }
            callees.extend(copies);
        }
        Some(callees)
    }
}
