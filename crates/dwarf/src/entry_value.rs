//! What a register held when its function was entered, recovered from the caller.
//!
//! A call site can say how to compute an argument from what the call leaves intact. The return
//! address tells which site made the call, so the probe compares it with each in turn.

use callscope_model::{BinaryOp, Expr, FileAddress};
use gimli::constants as c;
use gimli::{AttributeValue, DwAt, DwTag, Register, UnitOffset};

use crate::die::Die;
use crate::expression::Program;
use crate::location::Frame;
use crate::operand::bounded;
use crate::units::Unit;
use crate::{Dwarf, Subprogram};

const CALL_OPCODE: u8 = 0xe8;
const CALL_LENGTH: u64 = 5;
/// How many functions are looked at to rule out a cycle of tail calls.
const MAX_TAIL_CALLEES: usize = 16;

/// The direct calls that a unit makes, sorted.
pub(crate) struct CallSites(Vec<CallSite>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CallSite {
    callee: FileAddress,
    return_address: FileAddress,
    offset: UnitOffset,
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
    /// The value that `function`, seen in `frame`, was passed in a register. The expression faults
    /// if the call came from a site that does not say.
    pub(crate) fn passed_value(
        &self,
        frame: &Frame,
        function: &Subprogram,
        register: Register,
    ) -> Option<Expr> {
        let unit = self.units.get(function.die.unit)?;
        let sites = &unit.call_sites.get_or_init(|| self.direct_calls(unit)).0;
        let sites = &sites[sites.partition_point(|site| site.callee < function.entry)..];
        let return_address =
            frame.return_address().filter(|_| self.is_entered_by_its_caller(function))?;
        let mut known = None;
        for site in sites.iter().take_while(|site| site.callee == function.entry) {
            let Some(value) = self.argument(frame, unit, site, register) else { continue };
            let test = Expr::binary(
                BinaryOp::Eq,
                return_address.clone(),
                Expr::Address(site.return_address),
            );
            match bounded(Expr::select(test, value, known.clone().unwrap_or_else(fault))) {
                Ok(longer) => known = Some(longer),
                Err(_) => break,
            }
        }
        known
    }

    fn argument(
        &self,
        frame: &Frame,
        unit: &Unit,
        site: &CallSite,
        register: Register,
    ) -> Option<Expr> {
        let is_wanted = |parameter: &Die| {
            program(parameter, c::DW_AT_location).and_then(|p| p.as_register()) == Some(register)
        };
        let parameter = Die::read(&self.units, unit, site.offset)?.children().find(is_wanted)?;
        let value = program(&parameter, c::DW_AT_call_value)
            .or_else(|| program(&parameter, c::DW_AT_GNU_call_site_value))?;
        frame.in_caller(&parameter, &value, site.return_address - 1)
    }

    /// The machine code names the callee, as the debug info does not tell a function's clones apart.
    fn direct_calls(&self, unit: &Unit) -> CallSites {
        let direct = |site: Die| {
            let return_address =
                site.address(c::DW_AT_call_return_pc).or_else(|| site.address(c::DW_AT_low_pc))?;
            let code = self.elf.bytes_at(return_address - CALL_LENGTH, CALL_LENGTH)?;
            let distance = i32::from_le_bytes(*code.strip_prefix(&[CALL_OPCODE])?.first_chunk()?);
            let callee = return_address.offset(distance.into());
            Some(CallSite { callee, return_address, offset: site.id().offset() })
        };
        let root = unit.root(&self.units);
        let mut sites: Vec<_> = root.iter().flat_map(call_sites).filter_map(direct).collect();
        sites.sort_unstable();
        CallSites(sites)
    }

    /// False if tail calls may lead from the function back to itself. It could then run under a
    /// site's return address with other arguments than that site passed.
    fn is_entered_by_its_caller(&self, function: &Subprogram) -> bool {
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
            callees.extend(Some(copies).filter(|copies| !copies.is_empty())?);
        }
        Some(callees)
    }
}

fn fault() -> Expr {
    Expr::binary(BinaryOp::DivUnsigned, Expr::Const(0), Expr::Const(0))
}
