package prompt

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func read(body string) *Prompt {
	return Read(jsonscan.New(jsonscan.Bytes(body)), "", func(error) bool { return false }).Prompt
}

func TestALaterTurnExtendsTheEarlierOneAndKeepsItsKey(t *testing.T) {
	fill := strings.NewReplacer("SYSTEM", strings.Repeat("Be brief. ", 300), "FIRST", strings.Repeat("Why? ", 900))
	for name, turns := range map[string][2]string{
		"chat": {
			`{"model":"m","messages":[{"role":"system","content":"SYSTEM"},{"role":"user","content":"FIRST"}],"tools":[{"name":"f"}]}`,
			`{"tools":[{"name":"f"}],"seed":1,"messages":[{"role":"system","content":"SYSTEM"},{"role":"user","content":"FIRST"},{"role":"user","content":"And?"}],"model":"m"}`,
		},
		"Anthropic": {
			`{"messages":[{"role":"user","content":[{"type":"text","text":"FIRST","cache_control":{"type":"ephemeral","ttl":"1h"}}]}],"system":"SYSTEM"}`,
			`{"system":[{"type":"text","text":"SYSTEM"}],"messages":[{"role":"user","content":"FIRST"},{"role":"assistant","content":"So."}]}`,
		},
		"Responses": {
			`{"instructions":"SYSTEM","input":[{"content":"FIRST","role":"user"}]}`,
			`{"input":[{"content":"FIRST","role":"user"},{"type":"function_call_output","output":"1"}],"instructions":"SYSTEM","prompt":null}`,
		},
		"Gemini": {
			`{"contents":[{"parts":[{"text":"FIRST"}]}],"systemInstruction":{"parts":[{"text":"SYSTEM"}]}}`,
			`{"contents":[{"parts":[{"text":"FIRST"}]},{"role":"model","parts":[{"text":"So."}]}],"systemInstruction":{"parts":[{"text":"SYSTEM"}]}}`,
		},
	} {
		first, second := read(fill.Replace(turns[0])), read(fill.Replace(turns[1]))
		if first.Key != second.Key || second.Size <= first.Size || len(first.blocks) < 8 || !slices.Equal(first.blocks, second.blocks[:len(first.blocks)]) {
			t.Errorf("%s: %+v, and then %+v", name, first, second)
		}
		if other := read(fill.Replace(strings.Replace(turns[0], "SYSTEM", "Not SYSTEM", 1))); other.Key == first.Key || other.blocks[0] == first.blocks[0] {
			t.Errorf("%s: the system prompt makes no difference", name)
		}
	}
	ids := strings.Repeat("101,2023,", 500)
	if first, second := read(`{"prompt":[`+ids+`1]}`), read(`{"prompt":[`+ids+`1,2]}`); first.Key == second.Key || !slices.Equal(first.blocks, second.blocks) {
		t.Errorf("token ids: %+v, and then %+v", first, second)
	}
	for _, body := range []string{``, `[]`, `{"model":"m"}`, `{"prompt":null}`, `{"prompt":"cut`, `{"prompt":` + strings.Repeat("[", 10_000)} {
		if p := read(body); p != nil {
			t.Errorf("%.20s gave %+v", body, p)
		}
	}
}

func promptOf(parts ...string) *Prompt {
	b := NewBuilder()
	for _, part := range parts {
		b.Add([]byte(strings.Repeat(part, 10_000/len(part))))
	}
	return b.Prompt()
}

type upstream struct {
	backend.Absent
	requests int
	down     bool
}

func (u *upstream) Healthy() bool    { return !u.down }
func (u *upstream) NumRequests() int { return u.requests }

type pool struct {
	balance.Balancer
	servers   []*Server
	upstreams []backend.Upstream
}

func newPool(weights ...float64) *pool {
	p := &pool{Balancer: balance.Balancer{Rule: balance.DefaultRule(), Weights: weights, Backup: make([]bool, len(weights)), Clock: time.Now, Hot: balance.NewHotKeys(3, false)}}
	var members []ring.Member
	for i, weight := range weights {
		members, p.Members = append(members, ring.Member{Identity: fmt.Sprint(i), Weight: weight}), append(p.Members, &backend.Backend{Streams: new(backend.Streams)})
		p.servers, p.upstreams = append(p.servers, new(Server)), append(p.upstreams, new(upstream))
	}
	p.Ring, _ = ring.New(ring.Native(512), members)
	return p
}

func (p *pool) pick(prompt *Prompt) balance.Choice {
	return Pick(&p.Balancer, p.servers, prompt, &balance.Request{Key: ring.NewKey(prompt.Key), Upstreams: p.upstreams})
}

func (p *pool) serve(member int, prompt *Prompt) {
	queued := p.servers[member].Start(prompt, "")
	queued.End()
}

func TestTheRule(t *testing.T) {
	question := promptOf("document", "goes on", "question")
	for name, c := range map[string]struct {
		prepare func(p *pool, owner, other int)
		want    balance.Outcome
	}{
		"idle":                   {func(*pool, int, int) {}, balance.Owner},
		"cached on another":      {func(p *pool, _, other int) { p.serve(other, promptOf("document", "goes on", "earlier")) }, balance.Cached},
		"less than half matches": {func(p *pool, _, other int) { p.serve(other, promptOf("document", "differs")) }, balance.Owner},
		"forgotten":              {func(p *pool, _, other int) { p.serve(other, question); p.servers[other].Forget() }, balance.Owner},
		"failed":                 {func(p *pool, _, other int) { q := p.servers[other].Start(question, ""); q.Fail() }, balance.Owner},
		"cached on a drained":    {func(p *pool, _, other int) { p.serve(other, question); p.Members[other].Set(backend.Draining, true) }, balance.Owner},
		"a short queue":          {func(p *pool, owner, _ int) { p.servers[owner].Start(promptOf("before"), "") }, balance.Owner},
		"a long queue": {func(p *pool, owner, _ int) {
			p.servers[owner].Start(promptOf(strings.Split("abcdefghijklmno", "")...), "")
		}, balance.ShorterQueue},
		"the owner is down": {func(p *pool, owner, _ int) { p.upstreams[owner].(*upstream).down = true }, balance.Unhealthy},
		"the owner is at its cap": {func(p *pool, owner, _ int) {
			p.serve(owner, question)
			p.upstreams[owner].(*upstream).requests = 60
		}, balance.Overloaded},
	} {
		p := newPool(1, 1, 1)
		owner := p.Ring.Owner(ring.NewKey(question.Key))
		other := (owner + 1) % 3
		c.prepare(p, owner, other)
		if got := p.pick(question); got.Outcome != c.want || (got.Member == owner) != (c.want == balance.Owner) || c.want == balance.Cached && got.Member != other {
			t.Errorf("%s: %+v, want %v", name, got, c.want)
		}
	}
}

func TestWeightsCountIdleAndUnderLoad(t *testing.T) {
	for _, busy := range []bool{false, true} {
		p, counts := newPool(1, 3, 0), make([]int, 3)
		for i := range 1000 {
			prompt := promptOf(fmt.Sprint(i, " "))
			member := p.pick(prompt).Member
			if counts[member]++; busy {
				p.servers[member].Start(prompt, "")
			}
		}
		if counts[0] < 200 || counts[0] > 300 || counts[2] > 0 {
			t.Errorf("busy %v: %v", busy, counts)
		}
	}
}

func TestAServersMemoryIsBoundedAndItsQueueEmpties(t *testing.T) {
	var s Server
	kept := promptOf("in steady use")
	for i := range 5000 {
		for _, p := range []*Prompt{promptOf(fmt.Sprint(i, " ")), kept} {
			q := s.Start(p, "")
			q.End()
			q.Fail()
		}
	}
	if r := s.Reading(); len(s.newer)+len(s.older) > 2*generationBlocks || s.match(promptOf("0 ")).bytes > 0 || s.match(kept).bytes == 0 || r.Queued != 0 || r.Expected < r.Sent/3 {
		t.Errorf("%d blocks, with %+v", len(s.newer)+len(s.older), r)
	}
}

func TestAnImageCountsAtAFixedSize(t *testing.T) {
	for _, shape := range []string{`"content": [{"image_url": {"url": "%s"}}]`, `"content": [{"source": {"data": "%s"}}]`, `"images": ["%s"]`, `"parts": [{"inlineData": {"data": "%s"}}]`} {
		withImage := func(last string) *Prompt {
			return read(`{"messages": [{"role": "user", ` + fmt.Sprintf(shape, strings.Repeat("A", 2<<20)+last) + `}]}`)
		}
		if one, other := withImage("1"), withImage("2"); one.Size < imageSize || one.Size > imageSize+100 || one.Key == other.Key {
			t.Errorf("%s: %d bytes, with the keys %s and %s", shape, one.Size, one.Key, other.Key)
		}
	}
}

func TestAnAnnouncementIsNoToken(t *testing.T) {
	for _, pieces := range [][]string{
		{`data: {"choices": []}`},
		{": ping\n\n", `{"message": "hi"}`},
		{"event: response.created\n", `data: {"instructions": "say \"delta\""}`, `data: {"type": "response.output_text.delta", "delta": "a"}`},
		{`data: {"type": "message_start"}`, "event: ping", `data: {"delta": {}}`},
	} {
		var w TokenWatch
		if at := slices.IndexFunc(pieces, func(piece string) bool { return w.Sees([]byte(piece)) }); at != len(pieces)-1 {
			t.Errorf("%q has a token at %d", pieces, at)
		}
	}
}
