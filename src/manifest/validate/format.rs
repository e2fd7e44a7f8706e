//! The shapes of names. Compiling regular expressions would cost more than a pod's whole start.

#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// An RFC 1123 label.
    Label,
    /// An RFC 1123 subdomain.
    Subdomain,
    DriverName,
    /// A qualified name, such as the key of a label.
    QualifiedName,
    LabelValue,
    /// A key of a ConfigMap or a Secret.
    DataKey,
    EnvName,
    PortName,
    HeaderName,
    SearchDomain,
    Sysctl,
    Ip,
}

impl Format {
    pub fn allows(self, text: &str) -> bool {
        let fits = |limit: usize| (1..=limit).contains(&text.len());
        match self {
            Self::Label => fits(63) && is_word(text, is_lower, "-"),
            Self::Subdomain => fits(253) && text.split('.').all(|it| is_word(it, is_lower, "-")),
            Self::DriverName => fits(63) && Self::Subdomain.allows(&text.to_ascii_lowercase()),
            Self::QualifiedName => {
                let (prefix, name) = text.split_once('/').unzip();
                let name = name.unwrap_or(text);
                prefix.is_none_or(|prefix| Self::Subdomain.allows(prefix))
                    && !name.is_empty()
                    && Self::LabelValue.allows(name)
            }
            Self::LabelValue => {
                text.is_empty() || fits(63) && is_word(text, is_alphanumeric, "-_.")
            }
            Self::DataKey => {
                fits(253)
                    && consists_of(text, is_alphanumeric, "-_.")
                    && text != "."
                    && !text.starts_with("..")
            }
            Self::EnvName => {
                !text.is_empty() && text.chars().all(|it| matches!(it, ' '..='~') && it != '=')
            }
            Self::PortName => {
                fits(15)
                    && is_word(text, is_lower, "-")
                    && !text.contains("--")
                    && text.contains(|it: char| it.is_ascii_lowercase())
            }
            Self::HeaderName => !text.is_empty() && consists_of(text, is_alphanumeric, "-"),
            Self::SearchDomain => {
                let mut labels = text.strip_suffix('.').unwrap_or(text).split('.');
                let is_label =
                    |it: &str| is_word(it.strip_prefix('_').unwrap_or(it), is_lower, "-_");
                text == "." || fits(254) && labels.all(is_label)
            }
            Self::Sysctl => {
                fits(253) && text.split(['.', '/']).all(|it| is_word(it, is_lower, "-_"))
            }
            Self::Ip => ip(text).is_some(),
        }
    }

    /// Whether `text` is valid as the start of a name, which may end in a dash.
    pub fn allows_prefix(self, text: &str) -> bool {
        text.strip_suffix('-').map_or_else(
            || self.allows(text),
            |stem| !stem.is_empty() && self.allows(&format!("{stem}a")),
        )
    }

    /// What a valid one looks like.
    pub fn cure(self) -> &'static str {
        match self {
            Self::Label => {
                "use at most 63 lower-case letters, digits and '-', with a letter or digit at each end"
            }
            Self::Subdomain => {
                "use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at \
                 each end and beside each '.'"
            }
            Self::DriverName => {
                "use a domain name of at most 63 characters, such as csi.example.com"
            }
            Self::QualifiedName => {
                "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each \
                 end, perhaps after a prefix such as example.com/"
            }
            Self::LabelValue => {
                "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
            }
            Self::DataKey => {
                "use at most 253 letters, digits, '-', '_' and '.', and do not start with '..'"
            }
            Self::EnvName => "use printable ASCII characters other than '='",
            Self::PortName => {
                "use at most 15 lower-case letters, digits and single '-', with at least one \
                 letter; a port's number takes no quotes"
            }
            Self::HeaderName => "use letters, digits and '-'",
            Self::SearchDomain => "use a lower-case domain name",
            Self::Sysctl => "use a name such as net.core.somaxconn",
            Self::Ip => "use an IP address such as 10.0.0.1",
        }
    }
}

/// Parses an IP address. Kubernetes still takes leading zeros in an IPv4 address, and reads them as
/// decimal.
pub fn ip(text: &str) -> Option<std::net::IpAddr> {
    text.parse().ok().or_else(|| {
        let octet = |it: &str| it.parse::<u8>().ok().filter(|_| !it.starts_with('+'));
        let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
        Some(<[u8; 4]>::try_from(octets).ok()?.into())
    })
}

fn is_lower(character: char) -> bool {
    character.is_ascii_lowercase() || character.is_ascii_digit()
}

fn is_alphanumeric(character: char) -> bool {
    character.is_ascii_alphanumeric()
}

fn consists_of(text: &str, class: fn(char) -> bool, punctuation: &str) -> bool {
    text.chars().all(|character| class(character) || punctuation.contains(character))
}

/// Whether `text` is made of `class`, is not empty, and has punctuation only inside.
fn is_word(text: &str, class: fn(char) -> bool, punctuation: &str) -> bool {
    text.starts_with(class) && text.ends_with(class) && consists_of(text, class, punctuation)
}
