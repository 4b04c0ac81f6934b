package integration

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAlertRules(t *testing.T) {
	t.Parallel()
	if output, err := exec.Command(need(t, "promtool"), "test", "rules", "../monitoring/alerts_test.yml").CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, output)
	}
}

func TestEveryDashboardQueryHasData(t *testing.T) {
	t.Parallel()
	program, address := need(t, "prometheus"), rig.FreeAddress()
	a := startPool(t, 3).addresses
	p := startProxy(t, ringOf(a, "key prompt\npin\nversion canary 50% "+a[0], ""))
	config := p.file("prometheus.yml", fmt.Sprintf("scrape_configs:\n- {job_name: edge, scrape_interval: 500ms, static_configs: [{targets: [%q]}]}\n", p.Admin))
	prometheus, err := rig.Run(exec.Command(program, "--config.file", filepath.Join(p.Dir, config), "--storage.tsdb.path", t.TempDir(), "--web.listen-address", address), address)
	must(t, err)
	t.Cleanup(prometheus.Kill)

	text, err := os.ReadFile("../monitoring/dashboard.json")
	must(t, err)
	dashboard := decode[struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}](t, string(text))
	var queries []string
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).ReplaceAllString(variable.Query, `count by ($2) ($1)`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	for _, query := range queries {
		query = strings.NewReplacer("$job", "edge", "$ring", "sessions", "$__rate_interval", "1m").Replace(query)
		eventually(t, query+" has data", func() bool {
			p.place(5)
			reply, err := rig.Get(p.client, "http://"+address+"/api/v1/query?query="+url.QueryEscape(query))
			return err == nil && strings.Contains(reply.Body, `"value":[`) && !strings.Contains(reply.Body, "NaN")
		})
	}
	rules, err := os.ReadFile("../monitoring/alerts.yml")
	must(t, err)
	names := regexp.MustCompile(`caddy_consistent_ring_(\w+)`).FindAllStringSubmatch(string(rules), -1)
	for _, name := range names {
		wantIn(t, p.metrics(), name[1]+"{")
	}
	if len(queries) < 15 || len(names) < 4 {
		t.Errorf("only %d queries and %d metrics of alerts were found", len(queries), len(names))
	}
}
