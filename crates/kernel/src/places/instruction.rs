//! Whether a kprobe can go on one instruction.

use callscope_dwarf::Point;
use callscope_model::{FileAddress, Reason, Refusal};
use iced_x86::{Decoder, DecoderOptions};

use super::{Kind, Match, Search};
use crate::Error;
use crate::image::Image;
use crate::reserved::{self, Veto};
use crate::select::Found;

impl<'a> Search<'a, '_> {
    /// The match at `point`, or at a later instruction of its line if that one takes no kprobe.
    /// `None` for code that the kernel has freed.
    pub(super) fn at_point(
        &self,
        image: &'a Image,
        mut point: Point,
        kind: fn(Point) -> Kind,
    ) -> Result<Option<Match<'a>>, Refusal> {
        let Ok(debug) = image.debug() else { return Ok(None) };
        let code = debug.image_address(point.address).and_then(|at| image.symbols.at(at).first());
        let Some(code) = code.filter(|code| !image.is_freed(code)) else { return Ok(None) };
        let found = Found { image, code };
        let mut objection = self.host_objection(found)?;
        if let Some(veto) = debug.veto(point.address).filter(|_| objection.is_none()) {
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
            let code = found.bytes().map_err(|error| found.refusal(error))?;
            let mut instructions =
                Decoder::with_ip(64, &code, found.address(), DecoderOptions::NONE).into_iter();
            objection = match instructions.find(|instruction| instruction.next_ip() > address) {
                Some(instruction) if instruction.ip() == address => {
                    let patched = debug.and_then(|debug| debug.veto(debug.file_address(address)));
                    patched
                        .or(reserved::veto(&instruction))
                        .map(|veto| vetoed(found, address, veto))
                }
                Some(instruction) => Some(Error::new(
                    Reason::NotInstructionBoundary,
                    format!("{} is in the middle of an instruction", found.place(address)),
                    format!(
                        "use {} or {}",
                        found.place(instruction.ip()),
                        found.place(instruction.next_ip())
                    ),
                )),
                None => Some(Error::new(
                    Reason::NotInstructionBoundary,
                    format!("{} is past the end of the function", found.place(address)),
                    format!("use an offset below {:#x}", code.len()),
                )),
            };
        }
        let point = debug.and_then(|debug| debug.dwarf.point_at(debug.file_address(address)));
        Ok(Match { found, kind: point.map_or(Kind::Instruction(address), Kind::Line), objection })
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
