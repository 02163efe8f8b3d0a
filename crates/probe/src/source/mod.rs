//! Probes that need DWARF: lines, inlined calls and their variables. Addresses are those of the
//! debug info, so the kernel's resolver can use all of this too.

mod errno;
mod lines;
mod scope;
mod search;

use std::sync::Arc;

use callscope_lines::Point;
use callscope_model::{Capture, Function, Layout, Place, Provider, Space, Target};
use callscope_values::field;

pub use self::lines::line_rows;
pub use self::scope::DwarfScope;
pub use self::search::{FunctionCode, Spot, loop_warning};
use crate::VarKind;
use crate::capture::Scope;

/// The target for a line or an offset, before any captures.
pub fn hit(point: &Point, object: &Arc<str>, space: Space) -> Target {
    let Point { address, file, line, body, .. } = point.clone();
    Target {
        function: Function {
            name: body.name.as_str().into(),
            object: Arc::clone(object),
            provider: if space == Space::Kernel { Provider::Kernel } else { Provider::User },
            space,
            file: body.file.clone(),
            line: body.line,
            exit: Capture::default(),
        },
        place: Place::Point { address, file, line, inlined: false },
        trigger: false,
        capture: Capture::default(),
        layout: Layout::default(),
    }
}

/// Makes a [`hit`] at the start of an inlined call show that call's parameters.
pub fn mark_inlined(target: &mut Target, scope: &dyn Scope) {
    if let Place::Point { inlined, .. } = &mut target.place {
        *inlined = true;
    }
    let Some(types) = scope.types() else { return };
    let Capture { plan, args, .. } = &mut target.capture;
    let parameters = scope.variables().iter().filter(|v| v.kind == VarKind::Parameter);
    for v in parameters {
        let mut shown = field(plan, types, &v.name, v.ty, &v.location, &scope.options());
        scope.apply_notation(v.ty, &mut shown);
        args.push(shown);
    }
}
