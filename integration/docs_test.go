package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Their upstreams do not exist, so the configs are planned and not run.
func TestConfigsInTheDocsAreValid(t *testing.T) {
	t.Parallel()
	pages, err := filepath.Glob("../docs/*.md")
	must(t, err)
	p, checked := newProxy(t), 0
	for _, page := range append(pages, "../README.md") {
		text, err := os.ReadFile(page)
		must(t, err)
		for _, block := range codeBlock.FindAllStringSubmatch(string(text), -1) {
			var file string
			switch language, config := block[1], block[2]; {
			case !strings.Contains(config, "consistent_ring"):
				continue
			case language == "caddyfile":
				file = p.configFile("docs", siteBody(config))
			case language == "json":
				file = p.file("docs.json", config)
			default:
				continue
			}
			checked++
			_, stderr, err := p.try("", "ring", "plan", "--from", file, "--config", file)
			if err != nil && !strings.Contains(stderr, "has no known backends") {
				t.Errorf("%s: %s", page, stderr)
			}
		}
	}
	if checked < 10 {
		t.Errorf("only %d configs found", checked)
	}
}
