//! Installers write the workspace's absolute path into scripts and editable installs. In a sandbox
//! whose copy lies at another path, as a remote one's does, these must name that. A virtualenv's
//! `activate` is made anew, since people export their tokens there.

use memchr::memmem;

use crate::set::path::is_like;

/// Scripts are far smaller, and a program is not worth reading to learn that it is none.
const MAX_SIZE: u64 = 4 << 20;

/// Entry points in a virtualenv; the shims of pnpm and Yarn.
const SCRIPTS: &str = "bin/* .bin/* pyvenv.cfg";
/// Editable installs by setuptools, uv, Hatch, PDM, scikit-build and Meson.
const EDITABLE: &str = "*.pth *.egg-link direct_url.json site-packages/_*.py";
/// pnpm reinstalls if these name another folder.
const PNPM: &str = ".modules.yaml .pnpm-workspace-state*";

const ACTIVATE: &[u8] = br#"' _OLD_VIRTUAL_PATH="$PATH"
export PATH="$VIRTUAL_ENV/bin:$PATH"
deactivate() { PATH=$_OLD_VIRTUAL_PATH; unset VIRTUAL_ENV; }
"#;

pub(super) fn may_name_workspace(path: &[u8], size: u64) -> bool {
    size <= MAX_SIZE && [SCRIPTS, EDITABLE, PNPM].iter().any(|files| is_like(path, files))
}

/// What the file at `path` goes in with, if that is not its `text`.
pub(super) fn as_given(path: &[u8], text: &[u8], from: &[u8], to: &[u8]) -> Option<Vec<u8>> {
    let is_activator = memmem::find(text, b"VIRTUAL_ENV").is_some();
    let Some(environment) = path.strip_suffix(b"/bin/activate").filter(|_| is_activator) else {
        return relocate(text, from, to);
    };
    let folder = [to, b"/", environment].concat();
    let parts: Vec<_> = folder.split(|&byte| byte == b'\'').collect();
    Some([b"export VIRTUAL_ENV='", &parts.join(&br"'\''"[..])[..], ACTIVATE].concat())
}

/// `text` with the folder `from` replaced by `to`, or `None` if it is binary or stays as it is.
fn relocate(text: &[u8], from: &[u8], to: &[u8]) -> Option<Vec<u8>> {
    let is_in_name = |byte: &u8| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, 0x80..|b'.'| b'_' | b'-' | b'+' | b'@' | b'~')
    };
    let (mut moved, mut done) = (Vec::new(), 0);
    for at in memmem::find_iter(text, from) {
        let end = at + from.len();
        if !text[..at].last().is_some_and(is_in_name) && !text.get(end).is_some_and(is_in_name) {
            moved.extend([&text[done..at], to].concat());
            done = end;
        }
    }
    (done > 0 && from != to && !text.contains(&0)).then(|| [&moved, &text[done..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_folder_is_replaced_and_only_in_text() {
        let moved = |text: &str| relocate(text.as_bytes(), b"/app", b"/w").map(String::from_utf8);
        let text = "#!/app/bin 'file:///app' /apple /app-2 /usr/app/x ../app:/app";
        let expected = "#!/w/bin 'file:///w' /apple /app-2 /usr/app/x ../app:/w";
        assert_eq!(moved(text), Some(Ok(expected.to_owned())));
        assert_eq!(moved("/app\0"), None);
        assert_eq!(relocate(b"/app", b"/app", b"/app"), None);
    }
}
