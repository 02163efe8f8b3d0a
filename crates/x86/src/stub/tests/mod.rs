mod listings;
mod plans;
