/// Turns a title into a slug for a URL.
pub fn slugify(title: &str) -> String {
    heck::AsTrainCase(title).to_string()
}

#[test]
fn a_slug_is_in_lower_case() {
    assert_eq!(slugify("Hello, Sandbox World"), "hello-sandbox-world");
}
