package consistentring

import (
	"encoding/json"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// signatureOf takes the arguments of a ring, and further lines of its proxy.
func signatureOf(t *testing.T, ring, proxyLines string) string {
	t.Helper()
	proxy := new(reverseproxy.Handler)
	config := "reverse_proxy a:80 b:80 {\nlb_policy consistent_ring " + ring + "\n" + proxyLines + "\n}"
	if err := proxy.UnmarshalCaddyfile(caddyfile.NewTestDispenser(config)); err != nil {
		t.Fatal(err)
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(proxy.LoadBalancing.SelectionPolicyRaw, &fields); err != nil {
		t.Fatal(err)
	}
	delete(fields, "policy")
	policy, err := json.Marshal(fields)
	if err != nil {
		t.Fatal(err)
	}
	definition, err := defineFromJSON(policy, proxy)
	if err != nil {
		t.Fatal(err)
	}
	return definition.Signature
}

// A signature hashes the names of Go fields. It orders the unnamed rings of named routes, and so decides
// their names, and "caddy ring plan" compares it with that of a running Caddy. These values must not change.
func TestSignaturesStayAsTheyWereReleased(t *testing.T) {
	for _, c := range []struct{ name, ring, proxyLines, want string }{
		{"defaults", "", "", "eb4212009596b6af5ce9ee95396eac80"},
		{"a name", "{\nname shop\n}", "", "eb4212009596b6af5ce9ee95396eac80"},
		{"a transport", "", "transport http {\ndial_timeout 1s\n}", "eb4212009596b6af5ce9ee95396eac80"},
		{"placement", "header X-Key {\nvnodes 64\nweight a:80 2\nidentity a:80 one\nbackup b:80\n}", "", "dfd70a3ac997906c20bd2cfbf3428a74"},
		{"a layout", "uri {\nlayout nginx\n}", "", "11ab81bcbe57512d6e5b838d41bf7e65"},
		{"the bound", "uri {\nbalance_factor 2\nheadroom 3\nreplicas 2\nslow_start 30s\nlog_keys\n}", "", "ae87b5653f07f17b3fcaf50b780f8646"},
		{"a body", "json user {\nmax_body 1024\nfallback round_robin\n}", "", "bce1be7b82abda430f8a74cb58c71b42"},
		{"prompts", "prompt", "", "b22df9ea034360c49562e1d2939240f3"},
		{"copies", "uri {\nreplicas 2\nbroadcast PURGE\nreplicate PUT\n}", "", "2b9ce7c1b7dcd98c90a355724b05c69a"},
		{"versions", "browser {\nversion canary 10% b:80\n}", "", "f84a94034f3e29dcadfd8f9a949b6e44"},
		{"browser", "browser", "", "114e317be1312955d850bd4779be534c"},
		{"a secret", "browser {\nsecret s3cret\n}", "", "114e317be1312955d850bd4779be534c"},
		{"a cookie", "browser lb {\ncookie_domain example.com\ncookie_age 1d\n}", "", "ae7296b4ab98ef0121520768d2ca8f66"},
		{"pins", "cookie sid {\npin 1h {\nmax 9\nhold 1s\nlinger 1m\nstrict\nplace fewest\nstore file /pins\n}\n}", "", "be173e18201cfd7bb0aa725f8dd6b6c2"},
		{"page loads", "browser {\npin {\nmove page_load\n}\n}", "", "9bda6c81a95fe3efe8bfddf5e91dc9f6"},
		{"redis", "cookie sid {\npin {\nstore redis redis://store.invalid\n}\n}", "", "3793eaa36610d0de925189bf6d884b1f"},
		{"checks", "", "health_uri /health\nfail_duration 30s", "8d878e4165474c9105f521e48bc9601d"},
		{"discovery", "", "dynamic srv app.invalid", "46a42b6633b22156443a431b61a56675"},
	} {
		if got := signatureOf(t, c.ring, c.proxyLines); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
