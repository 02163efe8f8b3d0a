//! What a C++ class's own declarations say about how it is passed.
//!
//! The Itanium ABI passes a class by hidden reference if it is "non-trivial for the purposes of
//! calls". Clang writes down the answer. For GCC it is worked out from the special members.

use gimli::DwCc;
use gimli::constants as c;

use super::{stripped_type, type_name};
use crate::die::Die;
use crate::producer::Language;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passing {
    ByReference,
    ByValue,
    /// Its members and bases decide.
    LikeItsMembers,
    /// By reference or like its members, according to something that the debug info leaves out.
    Undecided,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Special {
    Destructor,
    Copy,
    Move,
    /// It is a copy or move constructor only if its later parameters have default arguments.
    LongerConstructor,
    MoveAssignment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Definition {
    Implicit,
    /// `= default` in the class.
    Defaulted,
    Deleted,
    ByUser,
}

pub(super) fn of(class: &Die) -> Passing {
    match class.number(c::DW_AT_calling_convention).map(|code| DwCc(code as u8)) {
        Some(c::DW_CC_pass_by_reference) => return Passing::ByReference,
        Some(c::DW_CC_pass_by_value) => return Passing::ByValue,
        _ if matches!(class.unit.language, Language::Cpp | Language::Other) => {}
        _ => return Passing::LikeItsMembers,
    }
    let mut members = Vec::new();
    for child in class.children() {
        if child.number(c::DW_AT_virtuality).is_some_and(|kind| kind != 0) {
            return Passing::ByReference;
        }
        if let Some(kind) = special_member(class, &child) {
            members.push((kind, definition(&child)));
        }
    }
    match by_special_members(&members) {
        // The standard library constrains such members only to be as trivial as what it holds.
        Passing::Undecided if type_name(class).is_some_and(|name| name.starts_with("std::")) => {
            Passing::LikeItsMembers
        }
        passing => passing,
    }
}

fn by_special_members(members: &[(Special, Definition)]) -> Passing {
    use Definition::{ByUser, Defaulted, Deleted, Implicit};
    let has = |kind, definition| members.contains(&(kind, definition));
    let mut is_undecided = has(Special::LongerConstructor, ByUser);
    for kind in [Special::Destructor, Special::Copy, Special::Move] {
        if has(kind, ByUser) {
            // Since C++20 there can be several, and their constraints say which one counts.
            if !has(kind, Defaulted) {
                return Passing::ByReference;
            }
            is_undecided = true;
        }
    }
    let has_constructor =
        |definition| has(Special::Copy, definition) || has(Special::Move, definition);
    // Declaring a move assignment deletes the copy constructor, and implies no move constructor.
    let declares_move_assignment =
        [Defaulted, Deleted, ByUser].into_iter().any(|it| has(Special::MoveAssignment, it));
    let can_be_moved = has_constructor(Implicit)
        || has_constructor(Defaulted)
        || !(has_constructor(Deleted) || declares_move_assignment);
    if !can_be_moved {
        Passing::ByReference
    } else if is_undecided {
        Passing::Undecided
    } else {
        Passing::LikeItsMembers
    }
}

fn definition(member: &Die) -> Definition {
    if member.flag(c::DW_AT_deleted) {
        Definition::Deleted
    } else if member.flag(c::DW_AT_artificial) {
        Definition::Implicit
    } else if member.number(c::DW_AT_defaulted) == Some(c::DW_DEFAULTED_in_class.0.into()) {
        Definition::Defaulted
    } else {
        Definition::ByUser
    }
}

fn special_member(class: &Die, member: &Die) -> Option<Special> {
    if member.tag() != c::DW_TAG_subprogram {
        return None;
    }
    let name = member.text(c::DW_AT_name)?;
    if name.starts_with('~') {
        return Some(Special::Destructor);
    }
    // An instance of a constructor template has arguments in its name, and never counts.
    let class_name = class.text(c::DW_AT_name)?;
    let is_constructor = class_name.split('<').next() == Some(&name);
    if !is_constructor && name != "operator=" {
        return None;
    }
    let mut parameters = member.children().filter(|child| {
        child.tag() == c::DW_TAG_formal_parameter && !child.flag(c::DW_AT_artificial)
    });
    let reference = stripped_type(&parameters.next()?)?;
    let is_rvalue = match reference.tag() {
        c::DW_TAG_reference_type => false,
        c::DW_TAG_rvalue_reference_type => true,
        _ => return None,
    };
    if type_name(&stripped_type(&reference)?) != type_name(class) {
        return None;
    }
    match (is_constructor, is_rvalue) {
        (true, _) if parameters.next().is_some() => Some(Special::LongerConstructor),
        (true, false) => Some(Special::Copy),
        (true, true) => Some(Special::Move),
        (false, true) => Some(Special::MoveAssignment),
        (false, false) => None,
    }
}
