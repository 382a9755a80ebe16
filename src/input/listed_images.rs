//! Finds out which images `--requests` names.

use std::path::Path;

use super::folder::Listing;
use super::images::{Listed, is_image_file, read_listed, read_path};
use super::{Traffic, arrays};
use crate::task::case::lines::{each_line, items, read_case, split};
use crate::task::images::ImageForm;
use crate::task::{Case, Task};
use crate::util::{Failure, Result, files, limits};

const HOW_TO_LIST: &str =
    r#"pass a folder of images, write each line as {"image": PATH}, or name a column of paths with --field"#;

impl Traffic {
    /// A folder that has arrays too is taken for those. A list is read only for a model that takes either.
    pub(super) fn names_images(&self, takes_either: bool) -> Result<bool> {
        if self.path.is_dir() {
            let has = |is_wanted| Listing::of(&self.path, is_wanted).map(|it| !it.found.is_empty());
            return Ok(has(is_image_file)? && !has(arrays::is_array_file)?);
        }
        let lists_images = || self.field.is_some() || (self.path.is_file() && self.listed_images().is_ok());
        Ok(is_image_file(&self.path) || (takes_either && !arrays::is_array_file(&self.path) && lists_images()))
    }

    pub(super) fn cases_of_images(&self, task: Task, form: Option<Result<ImageForm>>) -> Result<Vec<Case>> {
        let (at_path, name) = (|failure: Failure| failure.at(self.path.display()), self.path.display());
        self.refuse_unused("--split", self.split)?;
        if arrays::is_array_file(&self.path) {
            let message = format!("{name} holds arrays, but the task {task} takes images");
            return Err(Failure::usage(message, "pass images, or add --task tensors"));
        }
        let is_list = !self.path.is_dir() && !is_image_file(&self.path);
        if let Some(cases) = (is_list && self.field.is_none()).then(|| self.cases_of_run(task)).flatten() {
            return cases;
        }
        let no_model = || {
            Failure::usage(
                format!("{name} holds images, but no model was given that takes them"),
                "pass a graph whose input is a batch of images",
            )
        };
        let form = form.ok_or_else(no_model)??;
        self.refuse_unused("--id-field", self.id_field.is_some() && self.field.is_none())?;
        if is_list {
            return read_listed(&self.path.with_file_name(""), self.listed_images()?, &form).map_err(at_path);
        }
        self.refuse_unused("--field", self.field.is_some())?;
        let folder = if self.path.is_dir() { self.path.as_path() } else { Path::new("--requests") };
        read_path(&self.path, &form).map_err(|failure| failure.at(folder.display()))
    }

    /// Lines of `{"image": PATH}`, or with `--field` a column or key of paths.
    fn listed_images(&self) -> Result<Vec<Listed>> {
        let (cases, key) = match self.field {
            Some(_) => (self.cases_in_text(Task::Embed)?, "text"),
            None => {
                let text = files::read_text(&self.path, &limits::CASE_FILE)?;
                let (lines, failure) =
                    if text.trim_start().starts_with('[') { (items(&text)?, None) } else { split(&text) };
                let cases = failure.map_or_else(|| each_line(&lines, read_case), Err);
                (
                    cases.map_err(|failure| Failure { next: HOW_TO_LIST.into(), ..failure.at(self.path.display()) })?,
                    "image",
                )
            }
        };
        let listed = |(Case { id, tags, request }, number): (Case, usize)| {
            let file = request.members().get(key).and_then(|path| serde_json::from_str::<String>(path.get()).ok());
            let message = || format!("{}: request {number} has no path of an image", self.path.display());
            Ok(Listed { id, tags, file: file.ok_or_else(|| Failure::invalid(message(), HOW_TO_LIST))?.into() })
        };
        cases.into_iter().zip(1..).map(listed).collect()
    }
}
