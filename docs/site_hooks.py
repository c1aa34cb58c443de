"""MkDocs hooks that make the repository's relative links work in the site.

The README becomes the index page, and every other linked file outside docs/ becomes a page under `repository/`.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
# The first alternative consumes code, in which nothing is a link. The second captures a link's relative path.
_CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?P<path>[^():#\s]+)(?=[#)])", re.DOTALL)


def get_site_path(repository_path):
    if repository_path == "README.md":
        return "index.md"
    if repository_path.startswith("docs/"):
        return repository_path.removeprefix("docs/")
    return f"repository/{repository_path.removesuffix('.md')}.md"


def create_page(repository_path):
    """Return the Markdown for a file, and the repository paths of the existing files that it links to."""
    text, linked_paths = (ROOT / repository_path).read_text(encoding="utf-8"), []
    if not repository_path.endswith(".md"):
        return f"# {repository_path}\n\n````{Path(repository_path).suffix[1:]}\n{text}````\n", linked_paths

    def rewrite_link(match):
        if match["path"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(repository_path), match["path"]))
        # A link to a missing file gets no page, so MkDocs reports it.
        if (ROOT / target).is_file():
            linked_paths.append(target)
        return f"]({posixpath.relpath(get_site_path(target), posixpath.dirname(get_site_path(repository_path)) or '.')}"

    return _CODE_OR_LINK.sub(rewrite_link, text), linked_paths


def on_files(files, config):
    pending = ["README.md", *(f"docs/{x.src_uri}" for x in files.documentation_pages() if x.src_uri != "index.md")]
    visited = set()
    while pending:
        if (path := pending.pop()) in visited:
            continue
        visited.add(path)
        content, linked_paths = create_page(path)
        pending += [linked_path for linked_path in linked_paths if not linked_path.startswith("docs/")]
        if (page := files.get_file_from_path(get_site_path(path))) is not None:
            page.content_string = content
        else:
            files.append(
                File.generated(config, get_site_path(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files
