package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
)

// planner turns the flags of "plan" into the pairs of rings to compare.
type planner struct {
	*common
	define                 Definer
	from, pool, keys, page string
	add, remove, envFiles  []string
}

func planCommand(c *common, define Definer) *cobra.Command {
	p := &planner{common: c, define: define}
	cmd := command("plan", "Shows which keys a change would move, without making it", func(out *terminal, _ []string) error {
		if err := loadEnvFiles(p.envFiles); err != nil {
			return err
		}
		result, err := p.compare()
		if err != nil {
			return err
		}
		return p.print(out, result)
	})
	cmd.Flags().StringVar(&p.from, "from", "", "Config file to compare with (default: the running config)")
	cmd.Flags().StringSliceVar(&p.add, "add", nil, "Backend to add; repeatable")
	cmd.Flags().StringSliceVar(&p.remove, "remove", nil, "Backend to remove; repeatable")
	cmd.Flags().StringVar(&p.keys, "keys", "", "File of real keys, one a line, or - for standard input")
	cmd.Flags().StringSliceVar(&p.envFiles, "envfile", nil, "Environment file to load, as by \"caddy run\"; repeatable")
	poolFlag(cmd, &p.pool)
	htmlFlag(cmd, &p.page)
	return cmd
}

type planReport struct {
	Rings []*plan.Plan `json:"rings"`
	// Skipped says why the other rings have no plan.
	Skipped []string `json:"skipped,omitempty"`
}

func (p *planner) edits() bool { return len(p.add)+len(p.remove) > 0 }

func (p *planner) compare() (result planReport, err error) {
	olds, news, err := p.sides()
	if err != nil {
		return result, err
	}
	chosen, err := p.choose(news)
	if err != nil {
		return result, err
	}
	pairs := plan.Pair(olds, news)
	for n := 0; p.config == "" && n < len(news); n++ {
		pairs[n] = plan.Pairing{Old: n, Carried: true}
	}
	for _, n := range chosen {
		var made *plan.Plan
		if pairs[n].Old < 0 {
			err = fmt.Errorf("ring %q is new, so there is nothing to compare it with; if it replaces a ring, give both one name", news[n].Name)
		} else {
			made, err = p.planRing(olds[pairs[n].Old], news[n], pairs[n].Carried)
		}
		switch {
		case err == nil:
			result.Rings = append(result.Rings, made)
		case len(chosen) == 1 && pairs[n].Old >= 0:
			return result, err
		default:
			result.Skipped = append(result.Skipped, err.Error())
		}
	}
	for o, old := range olds {
		if p.ring == "" && !old.Stock && !slices.ContainsFunc(pairs, func(p plan.Pairing) bool { return p.Old == o }) {
			result.Skipped = append(result.Skipped, fmt.Sprintf("ring %q is not in the new config, so %s", old.Name, old.Losses()))
		}
	}
	if len(result.Rings) == 0 {
		return result, errors.New(strings.Join(result.Skipped, "; "))
	}
	return result, nil
}

func (p *planner) sides() (olds, news []plan.Side, err error) {
	var config []byte
	var stock []plan.Side
	switch fromStdin := slices.DeleteFunc([]string{p.config, p.from, p.keys}, func(file string) bool { return file != "-" }); {
	case len(fromStdin) > 1:
		return nil, nil, errors.New("only one of --config, --from and --keys can read standard input; give the others a file")
	case p.config == "" && !p.edits():
		return nil, nil, errors.New("there is no change to plan; give --config, --add or --remove")
	case p.config != "":
		if config, news, _, err = p.read(p.config); err != nil {
			return nil, nil, err
		}
	}
	if p.from != "" {
		_, olds, stock, err = p.read(p.from)
	} else if err = p.findAdmin(config); err == nil {
		olds, stock, err = p.running()
	}
	if p.config == "" {
		return olds, olds, err
	}
	return append(olds, stock...), news, err
}

func (p *planner) read(file string) (config []byte, rings, stock []plan.Side, err error) {
	if config, _, _, err = caddycmd.LoadConfig(file, p.adapter); err == nil {
		rings, stock, err = findRings(config, p.define)
	}
	if err != nil {
		return nil, nil, nil, fmt.Errorf("%s: %w", file, err)
	}
	return config, rings, stock, nil
}

// running also serves for a Caddy without this module, which is what a migration starts from.
func (p *planner) running() (rings, stock []plan.Side, err error) {
	query := url.Values{}
	if p.pool != "" {
		query = url.Values{"ring": {p.ring}, "pool": {p.pool}}
	}
	statuses, err := call[admin.Statuses](p.common, http.MethodGet, admin.Prefix+"status?"+query.Encode(), nil)
	for _, status := range statuses.Rings {
		rings = append(rings, plan.Running(status))
	}
	if p.config == "" || err != nil && !errors.Is(err, errNoModule) {
		return rings, nil, err
	}
	config, err := call[json.RawMessage](p.common, http.MethodGet, "/config/", nil)
	if err == nil {
		_, stock, err = findRings(config, p.define)
	}
	return rings, stock, err
}

// choose returns the indexes of the rings to plan for.
func (p *planner) choose(sides []plan.Side) (chosen []int, err error) {
	names := make([]string, len(sides))
	traits := make([]cluster.Traits, len(sides))
	for i, side := range sides {
		names[i], traits[i] = side.Name, side.Traits
	}
	chosen = cluster.Choose(traits, p.ring)
	switch {
	case len(sides) == 0:
		return nil, errors.New("the config has no lb_policy consistent_ring")
	case len(chosen) == 0:
		return nil, fmt.Errorf("there is no ring %q; the config has %s", p.ring, cluster.Choices(traits))
	case len(chosen) > 1 && (p.edits() || p.keys != ""):
		return nil, fmt.Errorf("there are several rings; choose one of %s with --ring", placement.Summary(names))
	}
	return chosen, nil
}

func (p *planner) planRing(from, to plan.Side, carried bool) (*plan.Plan, error) {
	assumed := p.config != "" && from.Dynamic && to.Dynamic
	if assumed {
		to.Dials = from.Dials
		to.Sources = from.Sources
	}
	added, err := dialsOf(p.add)
	if err != nil {
		return nil, err
	}
	if to, err = to.Edited(p.remove, added); err != nil {
		return nil, err
	}
	made, err := plan.New(from, to, carried)
	if err == nil && assumed {
		made.Notes = append(made.Notes, "The new config's dynamic source is taken to find the backends that the pool has now.")
	}
	return made, err
}

// dialsOf has Caddy's own parser spell each address, since the spelling is what is hashed.
func dialsOf(upstreams []string) (dials []string, err error) {
	for _, upstream := range upstreams {
		var proxy reverseproxy.Handler
		tokens := []caddyfile.Token{{File: "--add", Line: 1, Text: "to"}, {File: "--add", Line: 1, Text: strings.TrimSpace(upstream)}}
		if err := proxy.UnmarshalCaddyfile(caddyfile.NewDispenser(tokens)); err != nil {
			return nil, err
		}
		if len(proxy.Upstreams) == 0 || len(strings.Fields(upstream)) != 1 {
			return nil, fmt.Errorf("--add %q is not an address; write one like 10.0.0.5:8080", upstream)
		}
		for _, parsed := range proxy.Upstreams {
			dials = append(dials, parsed.Dial)
		}
	}
	return dials, nil
}
