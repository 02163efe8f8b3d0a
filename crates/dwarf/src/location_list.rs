//! Location lists, with GCC's views.
//!
//! Several statements can share one address. A view counts them, so that a list can say that a
//! variable changes from one to the next.

use std::ops::Range;

use callscope_elf::Bytes;
use callscope_model::FileAddress;
use gimli::constants as c;
use gimli::{AttributeValue, Expression, RawLocListEntry, Reader};

use crate::die::Die;
use crate::expression::{DAMAGED, OPTIMISED_OUT};
use crate::function::View;
use crate::operand::Reason;

pub(crate) struct LocationList(Vec<Entry>);

struct Entry {
    code: Range<FileAddress>,
    /// The views at which it starts and ends.
    views: Option<(u64, u64)>,
    expression: Expression<Bytes>,
}

impl LocationList {
    /// A variable's list, if it has one that can be read.
    pub fn of(variable: &Die) -> Option<LocationList> {
        LocationList::read(variable, variable.value(c::DW_AT_location)?).ok()
    }

    pub fn read(die: &Die, attribute: AttributeValue<Bytes>) -> Result<LocationList, Reason> {
        let mut views = match die.raw_value(c::DW_AT_GNU_locviews) {
            Some(AttributeValue::SecOffset(offset)) => die.units.view_list(die.unit, offset),
            _ => None,
        };
        let mut next_views = || {
            let views = views.as_mut()?;
            views.read_uleb128().ok().zip(views.read_uleb128().ok())
        };
        let entries = entries(die, attribute).map_err(|_| DAMAGED)?.into_iter();
        let entry = |(code, expression)| Entry { code, views: next_views(), expression };
        Ok(LocationList(entries.map(entry).collect()))
    }

    /// The expression for the instruction at `address`, and for one of its views if given.
    ///
    /// A debugger goes by the address alone, which gives the state after the last statement there.
    /// Where the view gives a different place, the variable is changed by a statement that has no
    /// instruction, and it is left unavailable so as not to contradict either.
    pub fn at(
        &self,
        address: FileAddress,
        view: Option<View>,
    ) -> Result<Expression<Bytes>, Reason> {
        let by_address = self.0.iter().find(|entry| entry.code.contains(&address));
        let by_view =
            view.and_then(|view| self.0.iter().find(|entry| entry.covers(address, view.number)));
        match (by_address, by_view) {
            (Some(a), Some(b)) if a.expression != b.expression => {
                Err("a statement that has no instruction of its own changes it here")
            }
            (None, _) if view.is_some_and(|view| view.is_at_join) => Err(OPTIMISED_OUT),
            _ => Ok(by_view.or(by_address).ok_or(OPTIMISED_OUT)?.expression.clone()),
        }
    }

    pub fn starts(&self) -> impl Iterator<Item = FileAddress> {
        self.0.iter().map(|entry| entry.code.start)
    }

    /// The expression on entry to a function. Its range is empty if the variable changes before
    /// the first instruction.
    pub fn on_entry(&self, entry: FileAddress) -> Result<Expression<Bytes>, Reason> {
        let first = self.0.iter().find(|e| e.code.contains(&entry) || e.code == (entry..entry));
        Ok(first.ok_or(OPTIMISED_OUT)?.expression.clone())
    }
}

impl Entry {
    fn covers(&self, address: FileAddress, view: u32) -> bool {
        self.views.is_some_and(|(first, end)| {
            ((self.code.start, first)..(self.code.end, end)).contains(&(address, view.into()))
        })
    }
}

/// The variables of a function and of the calls inlined in it that have a list, each with its own.
pub(crate) fn of_variables<'a>(
    function: &Die<'a>,
) -> impl Iterator<Item = (Die<'a>, LocationList)> + use<'a> {
    let Die { units, unit, .. } = *function;
    let variables = function.walk().filter(|step| {
        matches!(step.tag(), c::DW_TAG_variable | c::DW_TAG_formal_parameter)
            && step.has(c::DW_AT_location)
    });
    variables.filter_map(move |step| {
        let die = Die::read(units, unit, step.offset)?;
        let list = LocationList::of(&die)?;
        Some((die, list))
    })
}

/// The entries of a location list, with the empty ones that gimli would leave out.
fn entries(
    die: &Die,
    list: AttributeValue<Bytes>,
) -> gimli::Result<Vec<(Range<FileAddress>, Expression<Bytes>)>> {
    let unit = die.unit.part.reader();
    let Some(offset) = unit.attr_locations_offset(list)? else { return Ok(Vec::new()) };
    let mut base = unit.low_pc;
    let mut entries = Vec::new();
    let mut raw = unit.raw_locations(offset)?;
    while let Some(entry) = raw.next()? {
        let sized = |start: u64, length| start..start.wrapping_add(length);
        let (code, expression) = match entry {
            RawLocListEntry::BaseAddress { addr } => {
                base = addr;
                continue;
            }
            RawLocListEntry::BaseAddressx { addr } => {
                base = unit.address(addr)?;
                continue;
            }
            RawLocListEntry::AddressOrOffsetPair { begin, end, data }
            | RawLocListEntry::OffsetPair { begin, end, data } => {
                (base.wrapping_add(begin)..base.wrapping_add(end), data)
            }
            RawLocListEntry::StartEnd { begin, end, data } => (begin..end, data),
            RawLocListEntry::StartxEndx { begin, end, data } => {
                (unit.address(begin)?..unit.address(end)?, data)
            }
            RawLocListEntry::StartLength { begin, length, data } => (sized(begin, length), data),
            RawLocListEntry::StartxLength { begin, length, data } => {
                (sized(unit.address(begin)?, length), data)
            }
            RawLocListEntry::DefaultLocation { data } => (0..u64::MAX, data),
        };
        entries.push((FileAddress(code.start)..FileAddress(code.end), expression));
    }
    Ok(entries)
}
