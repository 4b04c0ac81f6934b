package consistentring_test

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	fencedCode = regexp.MustCompile("(?ms)^```.*?^```")
	inlineCode = regexp.MustCompile("`[^`\n]*`")
	linkTarget = regexp.MustCompile(`\]\(([^)]*)\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// notInAnchor matches what GitHub leaves out when it makes an anchor of a heading.
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	checked, broken := checkLinks(t, os.DirFS("."))
	for _, link := range broken {
		t.Error(link)
	}
	if checked < 100 {
		t.Errorf("only %d links found", checked)
	}
}

func TestTheCheckOfLinksFindsBrokenOnes(t *testing.T) {
	_, broken := checkLinks(t, fstest.MapFS{
		"README.md": {Data: []byte("[a](docs/a.md#the-apps-pin) [b](docs/a.md#twice-1) `[c](in-code)` [d](docs/gone.md) ![e](gone.svg)")},
		"docs/a.md": {Data: []byte("# The app's `pin`\n## Twice\n## Twice\n```sh\n# comment\n```\n[f](../README.md) [g](#comment) [h](htps://example.com)")},
	})
	want := []string{
		"README.md: docs/gone.md: no such file",
		"README.md: gone.svg: no such file",
		"docs/a.md: #comment: no such heading",
		"docs/a.md: htps://example.com: neither a relative link nor an https URL",
	}
	if !slices.Equal(broken, want) {
		t.Errorf("got %q", broken)
	}
}

// checkLinks counts the links of all pages, and describes those that are broken. It does not visit other sites.
func checkLinks(t *testing.T, files fs.FS) (checked int, broken []string) {
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		pages, err := fs.Glob(files, pattern)
		if err != nil {
			t.Fatal(err)
		}
		for _, page := range pages {
			prose := inlineCode.ReplaceAllString(withoutFences(t, files, page), "")
			for _, link := range linkTarget.FindAllStringSubmatch(prose, -1) {
				checked++
				if fault := faultOfLink(t, files, page, link[1]); fault != "" {
					broken = append(broken, fmt.Sprintf("%s: %s: %s", page, link[1], fault))
				}
			}
		}
	}
	return checked, broken
}

// faultOfLink says what is wrong with a link on a page, or returns "".
func faultOfLink(t *testing.T, files fs.FS, page, link string) string {
	target, err := url.Parse(link)
	switch {
	case err == nil && target.Scheme == "https" && target.Host != "":
		return ""
	case err != nil || target.Scheme != "" || link == "":
		return "neither a relative link nor an https URL"
	}
	file := page
	if target.Path != "" {
		file = path.Join(path.Dir(page), target.Path)
	}
	if _, err := fs.Stat(files, file); err != nil {
		return "no such file"
	}
	if target.Fragment != "" && !slices.Contains(anchorsOf(withoutFences(t, files, file)), target.Fragment) {
		return "no such heading"
	}
	return ""
}

func withoutFences(t *testing.T, files fs.FS, page string) string {
	text, err := fs.ReadFile(files, page)
	if err != nil {
		t.Fatal(err)
	}
	return fencedCode.ReplaceAllString(string(text), "")
}

// anchorsOf lists the anchors that GitHub gives a page's headings. It numbers a heading that is repeated.
func anchorsOf(text string) (anchors []string) {
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(text, -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(strings.TrimSpace(match[1])), "")
		name := strings.ReplaceAll(words, " ", "-")
		if seen[name] == 0 {
			anchors = append(anchors, name)
		} else {
			anchors = append(anchors, fmt.Sprintf("%s-%d", name, seen[name]))
		}
		seen[name]++
	}
	return anchors
}
