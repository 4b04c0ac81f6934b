package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Peer is another proxy, by the name of its program.
type Peer string

// The peers.
const (
	Nginx   Peer = "nginx"
	HAProxy Peer = "haproxy"
	Varnish Peer = "varnishd"
)

// Find returns the path of a program. It also looks where Debian puts servers, which is not on every user's PATH.
func Find(program string) (string, error) {
	if path, err := exec.LookPath(program); err == nil {
		return path, nil
	}
	path, err := exec.LookPath("/usr/sbin/" + program)
	if err != nil {
		return "", fmt.Errorf("%s is not installed; .ci/run shows where to get it", program)
	}
	return path, nil
}

// Find returns the path of the peer's program.
func (p Peer) Find() (string, error) { return Find(string(p)) }

// Start runs the peer on a free port, in front of what pool defines: for nginx
// an upstream and for HAProxy a backend, both named "app", and for Varnish a whole VCL.
func (p Peer) Start(dir, pool string) (*Process, error) { return p.StartAt(FreeAddress(), dir, pool) }

// StartAt is Start at a given address.
func (p Peer) StartAt(address, dir, pool string) (*Process, error) {
	switch p {
	case Nginx:
		pool = fmt.Sprintf(nginxFrame, pool, address, nginxProxy)
	case HAProxy:
		pool = fmt.Sprintf(haproxyFrame, address, pool)
	}
	return p.run(address, dir, pool)
}

// StartNginxSite runs an nginx with the lines of one server.
func StartNginxSite(dir, lines string) (*Process, error) { return StartNginx(dir, "", lines) }

// StartNginx is StartNginxSite with upstreams for those lines to name.
func StartNginx(dir, upstreams, lines string) (*Process, error) {
	return StartNginxAt(FreeAddress(), dir, upstreams, lines)
}

// StartNginxAt is StartNginx on a given address.
func StartNginxAt(address, dir, upstreams, lines string) (*Process, error) {
	return Nginx.run(address, dir, fmt.Sprintf(nginxFrame, upstreams, address, lines))
}

func (p Peer) run(address, dir, config string) (*Process, error) {
	program, err := p.Find()
	if err != nil {
		return nil, err
	}
	file := filepath.Join(dir, string(p)+".conf")
	var args []string
	switch p {
	case Nginx:
		args = []string{"-p", dir, "-c", file, "-e", "stderr"}
	case HAProxy:
		args = []string{"-db", "-f", file}
	case Varnish:
		args = []string{"-F", "-j", "none", "-T", "none", "-n", filepath.Join(dir, "varnish"), "-s", "malloc,16m", "-a", address, "-f", file}
	}
	if err := os.WriteFile(file, []byte(config), 0o600); err != nil {
		return nil, err
	}
	return Run(exec.Command(program, args...), address)
}

const nginxFrame = `daemon off;
master_process off;
# Only root heeds this. The default names a group that Debian lacks.
user root;
pid nginx.pid;
error_log stderr crit;
worker_rlimit_nofile 8192;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path temp;
	proxy_temp_path temp;
	fastcgi_temp_path temp;
	uwsgi_temp_path temp;
	scgi_temp_path temp;
	keepalive_requests 1000000;
	%s
	server {
		listen %s;
		%s
	}
}
`

const nginxProxy = `location / {
	proxy_pass http://app;
	proxy_http_version 1.1;
	proxy_set_header Connection "";
	proxy_read_timeout 120s;
}`

const haproxyFrame = `global
	maxconn 4000
defaults
	mode http
	timeout connect 5s
	timeout client 120s
	timeout server 120s
frontend site
	bind %s
	default_backend app
%s
`
