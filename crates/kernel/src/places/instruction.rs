//! Whether a kprobe can go on one instruction.

use callscope_model::{FileAddress, Reason, Refusal};
use callscope_probe::source::{FunctionCode, Spot};

use super::{Kind, Match, Search};
use crate::Error;
use crate::image::Image;
use crate::reserved::{self, Veto};
use crate::select::Found;

impl<'a> Search<'a, '_> {
    /// The match at a line or an inlined call, or at a later instruction of the line if that one
    /// takes no kprobe. `None` for code that the kernel has freed.
    pub fn at_spot(&self, image: &'a Image, spot: Spot) -> Result<Option<Match<'a>>, Refusal> {
        let (mut point, kind): (_, fn(_) -> Kind) = match spot {
            Spot::Described(point) => (point, Kind::Line),
            Spot::InlinedCall(point) => (point, Kind::Inlined),
            Spot::Bare(_) => return Ok(None),
        };
        let Ok(debug) = image.debug() else { return Ok(None) };
        let code = image.symbols.at(point.address.0.wrapping_add(debug.bias)).first();
        let Some(code) = code.filter(|code| !image.is_freed(code)) else { return Ok(None) };
        let found = Found { image, code };
        let mut objection = self.host_objection(found)?;
        if objection.is_none()
            && let Some(veto) = debug.veto(point.address)
        {
            let stops = |address: &FileAddress| {
                debug.veto(*address).is_none_or(|veto| !veto.falls_through())
            };
            let stop = [point.address].into_iter().chain(point.later.iter().copied()).find(stops);
            match stop.filter(|address| debug.veto(*address).is_none()) {
                Some(address) => point.address = address,
                None => objection = Some(vetoed(found, (point.address + debug.bias).0, veto)),
            }
        }
        Ok(Some(Match { found, kind: kind(point), objection }))
    }

    /// The match at an address that the user chose, in the function `found`.
    pub(super) fn instruction(&self, found: Found<'a>, address: u64) -> Result<Match<'a>, Refusal> {
        let debug = found.image.debug().ok();
        let mut objection = self.host_objection(found)?;
        if objection.is_none() {
            let bytes = &found.bytes().map_err(|error| found.refusal(error))?;
            let processor = callscope_sites::processor(found.image.architecture());
            let code = FunctionCode {
                name: &found.code.name,
                object: &found.image.name,
                bytes,
                processor,
            };
            let offset = address - found.address();
            objection = match code.instruction_at(offset) {
                Ok(_) => {
                    let patched = debug.and_then(|debug| debug.veto(debug.file_address(address)));
                    let veto =
                        patched.or_else(|| reserved::veto(processor, &bytes[offset as usize..]));
                    veto.map(|veto| vetoed(found, address, veto))
                }
                Err(refusal) => Some(Error::new(refusal.reason, refusal.message, refusal.remedy)),
            };
        }
        let kind =
            match debug.map(|debug| Spot::at(Some(&debug.lines), debug.file_address(address))) {
                Some(Spot::Described(point)) => Kind::Line(point),
                _ => Kind::Instruction(address),
            };
        Ok(Match { found, kind, objection })
    }

    /// The kernel judges a `.cold` part by the function whose bare name it has.
    fn host_objection(&self, host: Found<'a>) -> Result<Option<Error>, Refusal> {
        let symbols = &host.image.symbols;
        let parent = host.code.is_cold().then(|| symbols.named(host.name()).next()).flatten();
        self.objection(Found { code: parent.unwrap_or(host.code), ..host })
    }
}

fn vetoed(found: Found<'_>, address: u64, veto: Veto) -> Error {
    let message = format!("the instruction at {} is {}", found.place(address), veto.description());
    Error::new(
        Reason::UnsafeToProbe,
        message,
        "probe the line or the instruction before or after it",
    )
}
