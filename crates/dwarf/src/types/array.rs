//! Arrays, whose bounds and order depend on the language.

use callscope_model::Type;
use gimli::constants as c;
use gimli::{AttributeValue, DwLang};

use crate::die::Die;

const FORTRAN: [DwLang; 5] = [
    c::DW_LANG_Fortran77,
    c::DW_LANG_Fortran90,
    c::DW_LANG_Fortran95,
    c::DW_LANG_Fortran03,
    c::DW_LANG_Fortran08,
];

/// `None` if its elements do not simply lie side by side at its own address.
pub(super) fn convert(die: &Die) -> Option<Type> {
    let dimensions: Vec<Die> = die.children().filter(is_dimension).collect();
    let has_stride = |die: &Die| die.has(c::DW_AT_byte_stride) || die.has(c::DW_AT_bit_stride);
    if die.has(c::DW_AT_data_location) || has_stride(die) || dimensions.iter().any(has_stride) {
        return None;
    }
    let language = match die.unit.root(die.units)?.value(c::DW_AT_language) {
        Some(AttributeValue::Language(language)) => Some(language),
        _ => None,
    };
    let first_index = language.and_then(DwLang::default_lower_bound).unwrap_or(0) as i128;
    let mut counts: Vec<_> = dimensions.iter().map(|it| count(it, first_index)).collect();
    if counts.is_empty() {
        counts.push(None);
    }
    let is_in_columns = match die.number(c::DW_AT_ordering) {
        Some(ordering) => ordering == u64::from(c::DW_ORD_col_major.0),
        None => language.is_some_and(|language| FORTRAN.contains(&language)),
    };
    if is_in_columns {
        counts.reverse();
    }
    Some(Type::Array { element: die.type_id(), counts, vector: die.flag(c::DW_AT_GNU_vector) })
}

fn is_dimension(child: &Die) -> bool {
    matches!(child.tag(), c::DW_TAG_subrange_type | c::DW_TAG_enumeration_type)
}

/// `None` if a bound is missing, or is computed at run time.
fn count(dimension: &Die, default_first: i128) -> Option<u64> {
    if dimension.has(c::DW_AT_count) {
        return dimension.number(c::DW_AT_count);
    }
    let first = if dimension.has(c::DW_AT_lower_bound) {
        dimension.constant(c::DW_AT_lower_bound)?
    } else {
        default_first
    };
    let span = dimension.constant(c::DW_AT_upper_bound)?.checked_sub(first)?;
    // An empty array's last index is -1, which may be written without a sign.
    Some((span as u64).wrapping_add(1))
}
