//! The search for single instructions, which user programs and the kernel have in common.
//!
//! Each resolver knows its own symbols, and which instructions its engine can probe. Between those
//! two steps, the way from a function or a file to instructions is the same.

use std::sync::Arc;

use callscope_code::{Control, Instruction, Processor};
use callscope_dwarf::Body;
use callscope_lines::{Lines, MergedIterations, Point};
use callscope_model::{FileAddress, Reason, Refusal};

use super::lines::{function_lines, source_lines};
use crate::Spec;

/// A single instruction to probe.
#[derive(Clone)]
pub enum Spot {
    /// A line, or an offset in code that has debug info.
    Described(Point),
    /// The start of an inlined call.
    InlinedCall(Point),
    /// An instruction that no debug info describes.
    Bare(FileAddress),
}

impl Spot {
    /// The instruction at an address, with what the debug info says of it.
    pub fn at(lines: Option<&Lines>, address: FileAddress) -> Spot {
        let point = lines.and_then(|lines| lines.point_at(address));
        point.map_or(Spot::Bare(address), Spot::Described)
    }

    /// Every place where these inlined calls begin.
    pub fn of_inlined_calls(lines: &Lines, calls: &[Arc<Body>]) -> Vec<Spot> {
        calls.iter().flat_map(|call| lines.entry_points(call)).map(Spot::InlinedCall).collect()
    }

    /// Every place where a call begins that was inlined into this function, outer calls first.
    pub fn of_calls_inlined_into(
        lines: &Lines,
        function: Arc<callscope_dwarf::Subprogram>,
    ) -> Vec<Spot> {
        let mut bodies = lines.dwarf().bodies(&function);
        bodies.retain(|body| body.inlined);
        Spot::of_inlined_calls(lines, &bodies)
    }

    /// The lines that a spec selects. If it names a function, `bodies` are that function's copies.
    pub fn of_lines(
        lines: &Lines,
        spec: &Spec,
        mut bodies: Vec<Arc<Body>>,
    ) -> Result<Vec<Spot>, Refusal> {
        // The lines of one real function are worked out together.
        bodies.sort_by_key(|body| body.function.entry);
        let points = match spec.function {
            Some(_) => function_lines(spec, lines, &bodies)?,
            None => source_lines(spec, lines)?,
        };
        Ok(points.into_iter().map(Spot::Described).collect())
    }

    /// What the debug info says of it.
    pub fn point(&self) -> Option<&Point> {
        match self {
            Spot::Described(point) | Spot::InlinedCall(point) => Some(point),
            Spot::Bare(_) => None,
        }
    }

    /// Where the instruction is.
    pub fn address(&self) -> FileAddress {
        match self {
            Spot::Described(point) | Spot::InlinedCall(point) => point.address,
            Spot::Bare(address) => *address,
        }
    }

    /// Whether it is in the code of an inlined call.
    pub fn is_inlined(&self) -> bool {
        self.point().is_some_and(|point| point.body.inlined)
    }
}

/// The warning that a point's hits may each stand for several iterations of a loop, if they may.
pub fn loop_warning(point: &Point, object: &str) -> Option<Refusal> {
    let (kind, flag) = match point.merged_iterations? {
        MergedIterations::Vectorised => ("a loop of vector instructions", "-fno-tree-vectorize"),
        MergedIterations::Unrolled => ("a loop that looks unrolled", "-fno-unroll-loops"),
    };
    let line = point.line?;
    Some(Refusal {
        function: point.body.name.clone(),
        object: object.to_owned(),
        reason: Reason::CallsMayBeMissed,
        message: format!(
            "line {line} is in {kind}, where one hit may stand for several iterations"
        ),
        remedy: format!("build with {flag} to see each iteration"),
    })
}

/// The code of a function, in which the user has chosen an offset.
pub struct FunctionCode<'a> {
    /// As a probe would name it.
    pub name: &'a str,
    /// The object that holds it.
    pub object: &'a str,
    /// All of its bytes.
    pub bytes: &'a [u8],
    /// What decodes them.
    pub processor: &'static dyn Processor,
}

impl FunctionCode<'_> {
    /// The instruction that starts at an offset. Its address is that offset.
    pub fn instruction_at(&self, offset: u64) -> Result<Instruction, Refusal> {
        let FunctionCode { name, object, bytes, processor } = self;
        let all = processor.decode(bytes, FileAddress::ZERO);
        let mut nearest = Vec::new();
        for instruction in all.take_while(|it| it.control != Control::Invalid) {
            let start = instruction.address.0;
            if start == offset {
                return Ok(instruction);
            }
            if start < offset {
                nearest.clear();
            }
            nearest.push(format!("{name}+{start:#x}"));
            if start > offset {
                break;
            }
        }
        let size = bytes.len() as u64;
        let message = if offset < size {
            format!("{name}+{offset:#x} is not the start of an instruction")
        } else {
            format!("{name}+{offset:#x} is past the end of the function, which has {size} bytes")
        };
        let remedy = if nearest.is_empty() {
            format!("probe `{name}` itself")
        } else {
            format!("use {}", nearest.join(" or "))
        };
        let reason = Reason::NotInstructionBoundary;
        Err(Refusal {
            function: name.to_string(),
            object: object.to_string(),
            reason,
            message,
            remedy,
        })
    }
}
