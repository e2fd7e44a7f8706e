//! A place in an object, at which faults are noted.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use super::Problem;
use super::problem::Source;

/// The faults of one object.
#[derive(Default)]
pub struct Faults {
    problems: RefCell<Vec<Problem>>,
    /// Fields that could not be decoded. A stand-in took their place, and its faults are not real.
    unreadable: RefCell<HashSet<String>>,
}

impl Faults {
    pub fn root(&self) -> Field<'_> {
        Field { faults: self, path: String::new(), api_path: None }
    }

    /// Returns the faults as problems, in the order of the file.
    pub fn into_problems(self, source: &Source, object: Option<&str>) -> Vec<Problem> {
        let place = |problem| source.place(Problem { object: object.map(Into::into), ..problem });
        let mut problems: Vec<_> = self.problems.into_inner().into_iter().map(place).collect();
        problems.sort_by_key(|problem| problem.line);
        problems.dedup();
        problems
    }

    fn is_unreadable(&self, path: &str) -> bool {
        let unreadable = self.unreadable.borrow();
        let ancestors = path.match_indices(['.', '[']).map(|(end, _)| &path[..end]);
        ancestors.chain([path]).any(|path| unreadable.contains(path))
    }
}

#[derive(Clone)]
pub struct Field<'a> {
    faults: &'a Faults,
    path: String,
    /// The path that the API server names, where that differs. It leaves out an index here and
    /// there, and has its own names for some fields.
    api_path: Option<String>,
}

impl<'a> Field<'a> {
    pub fn child(&self, name: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        self.extend(&[dot, name].concat())
    }

    /// An item of a list, or an entry of a map.
    pub fn index(&self, index: impl Display) -> Self {
        self.extend(&format!("[{index}]"))
    }

    fn extend(&self, step: &str) -> Self {
        let extend = |path: &String| [path, step].concat();
        Self {
            faults: self.faults,
            path: extend(&self.path),
            api_path: self.api_path.as_ref().map(extend),
        }
    }

    /// The items of the list in the child `name`, each with its field.
    pub fn each<'t, T>(
        &self,
        name: &str,
        list: impl IntoIterator<Item = &'t Vec<T>>,
    ) -> impl Iterator<Item = (&'t T, Self)>
    where
        T: 't,
    {
        let items = list.into_iter().flatten().enumerate();
        items.map(move |(index, item)| (item, self.child(name).index(index)))
    }

    /// This field, which the API server calls `other`.
    pub fn reported_at(self, other: &Self) -> Self {
        Self { api_path: Some(other.api_path.as_ref().unwrap_or(&other.path).clone()), ..self }
    }

    pub fn refuse(&self, message: impl Into<String>) {
        self.note(message.into(), None);
    }

    pub fn refuse_with(&self, message: impl Into<String>, cure: impl Into<String>) {
        self.note(message.into(), Some(cure.into()));
    }

    /// Refuses a value that cannot be decoded. No more is said about it, or about what it holds.
    pub fn unreadable(&self, message: String, cure: Option<String>) {
        self.note(message, cure);
        self.faults.unreadable.borrow_mut().insert(self.path.clone());
    }

    pub fn note(&self, message: String, cure: Option<String>) {
        if self.faults.is_unreadable(&self.path) {
            return;
        }
        self.faults.problems.borrow_mut().push(Problem {
            field: Some(self.path.clone()).filter(|path| !path.is_empty()),
            api_field: self.api_path.clone().filter(|api_path| !self.path.starts_with(api_path)),
            message,
            cure,
            ..Problem::default()
        });
    }
}
