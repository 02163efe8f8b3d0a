mod listings;
mod machine;
mod plans;
