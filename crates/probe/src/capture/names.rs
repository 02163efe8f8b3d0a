//! What a name, or `$retval`, stands for in a capture or a condition.

use callscope_model::{Expr, Shape, Type};
use callscope_values::{strip, type_name};

use super::evaluate::{Evaluated, Evaluator};
use super::operand::{Integer, Operand, Ty};
use super::{CaptureError, Variable};

impl Evaluator<'_> {
    /// `source` is the file that the user says a static variable is in.
    pub fn name(&self, name: &str, source: Option<&str>) -> Evaluated {
        if source.is_none()
            && let Some(operand) = self.nearby(name)
        {
            return Ok(operand);
        }
        match self.scope.global(name, source) {
            Some(variable) => Ok(self.variable(&variable)),
            // In C it is a macro, so the debug info does not have it.
            None if name == "errno" => self.errno(),
            None if name == "nil" => Ok(Operand::value(Integer::INT.ty(), Ok(Expr::Const(0)))),
            None => Err(self.unknown(name)),
        }
    }

    fn nearby(&self, name: &str) -> Option<Operand> {
        self.library_parameter(name)
            .or_else(|| self.local(name))
            .or_else(|| self.known_field(name))
            .or_else(|| self.member(self.local("this")?, name).ok())
            .or_else(|| self.member(self.coroutine_frame()?, name).ok())
            .or_else(|| self.enumerator(name))
    }

    fn local(&self, name: &str) -> Option<Operand> {
        let variable = self.scope.variables().iter().find(|variable| &*variable.name == name)?;
        Some(self.variable(variable))
    }

    fn known_field(&self, name: &str) -> Option<Operand> {
        // A marker's `$arg1` is its field `arg1`, even where a variable has that name.
        let name = name.strip_prefix('$').unwrap_or(name);
        let field = self.known.args.iter().find(|field| &*field.name == name)?;
        Operand::of_field(field, self.known).map(|operand| self.as_passed(operand))
    }

    /// A parameter of a library function, by the name in its manual. It reads as it is shown, but
    /// a pointer also has a type to go through.
    fn library_parameter(&self, name: &str) -> Option<Operand> {
        let pointees = self.scope.library_pointees()?;
        let position = self.known.args.iter().position(|field| &*field.name == name)?;
        let mut operand = match &self.known.args[position].shape {
            // One that is shown by what it points to, as `argv` is, is still a pointer to compute with.
            Shape::Described { data, .. } if matches!(**data, Shape::At { .. }) => {
                let pointer = Expr::Argument(u8::try_from(position).ok()?);
                self.as_passed(Operand::value(Ty::Shown(Shape::Pointer), Ok(pointer)))
            }
            _ => self.known_field(name)?,
        };
        if !matches!(operand.ty, Ty::Shown(Shape::Pointer)) {
            return Some(operand);
        }
        if let Some(declared) = self.scope.variables().get(position)
            && let Type::Pointer { target, .. } = *strip(self.types, declared.ty)
            && matches!(*strip(self.types, target), Type::Aggregate(_))
        {
            operand.ty = Ty::Declared(declared.ty);
        } else if let Some(Some(pointee)) = pointees.get(position)
            // A buffer for output is no string.
            && !matches!(pointee, Shape::Char { .. })
        {
            operand.ty = Ty::Pointer(Ty::Shown(pointee.clone()).into());
        }
        Some(operand)
    }

    /// In the body of a coroutine, GCC describes its parameters only as members of its frame.
    fn coroutine_frame(&self) -> Option<Operand> {
        let frame = self.local("frame_ptr")?;
        let Ty::Declared(pointer) = frame.ty else { return None };
        if type_name(self.types, pointer).contains(".Frame") { Some(frame) } else { None }
    }

    fn enumerator(&self, name: &str) -> Option<Operand> {
        let bare = name.rsplit("::").next()?;
        let mut all = self.enumerators.iter().rev().flat_map(|names| names.iter());
        let (value, _) = all.find(|(_, own)| own.rsplit("::").next() == Some(bare))?;
        Some(Operand::value(Integer::LONG.ty(), Ok(Expr::Const(*value))))
    }

    fn unknown(&self, name: &str) -> CaptureError {
        let mut names: Vec<_> = self.scope.variables().iter().map(|v| v.name.clone()).collect();
        if names.is_empty() || self.scope.library_pointees().is_some() {
            names = self.known.args.iter().map(|field| field.name.clone()).collect();
        }
        if names.is_empty() && self.scope.types().is_none() {
            return CaptureError::no_debug_info(&format!("`{name}` is not known"));
        }
        let enumerators = self.enumerators.iter().flat_map(|names| names.iter());
        names.extend(enumerators.map(|(_, name)| name.clone()));
        CaptureError::missing(format!("there is no `{name}` here"), name, "names in scope", &names)
    }

    pub fn errno(&self) -> Evaluated {
        let address = self.scope.errno().ok_or_else(|| {
            let message = "`errno` can be read only in code that is linked with glibc";
            CaptureError::new(message, "a `syscall:` probe shows the error of each system call")
        })?;
        Ok(Operand::in_memory(Integer::INT.ty(), Ok(address)))
    }

    pub fn result(&self) -> Evaluated {
        let Some(exit) = self.exit else {
            let message = "`$retval` is known only when a function returns";
            return Err(CaptureError::new(message, "capture it in a FUNCTION%return probe"));
        };
        if self.has_several_results() {
            let message = "the function has several results";
            return Err(CaptureError::new(message, "choose one, as in $retval[0]"));
        }
        if let Some(Variable { ty, location, .. }) = self.scope.result() {
            return Ok(Operand { ty: Ty::Declared(ty), location });
        }
        match exit.value.as_ref().and_then(|value| Operand::of_field(value, exit)) {
            Some(result) => Ok(result),
            None if self.scope.types().is_none() => {
                Ok(Operand::value(Ty::Untyped, Ok(Expr::Result(0))))
            }
            None => Err(CaptureError::new("the function returns nothing", "leave out `$retval`")),
        }
    }

    pub fn has_several_results(&self) -> bool {
        self.exit.is_some() && !self.scope.several_results().is_empty()
    }

    /// One of the results of a Go function, counting from 0.
    pub fn one_result(&self, index: u64) -> Evaluated {
        let results = self.scope.several_results();
        let Some(Variable { ty, location, .. }) = results.get(index as usize) else {
            let count = results.len();
            let remedy = format!("use $retval[0] to $retval[{}]", count - 1);
            return Err(CaptureError::new(format!("the function has {count} results"), remedy));
        };
        Ok(Operand { ty: Ty::Declared(*ty), location: location.clone() })
    }
}
