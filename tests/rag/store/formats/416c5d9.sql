-- pg_dump of a store that the release 416c5d9 wrote
CREATE EXTENSION IF NOT EXISTS vector SCHEMA public;
CREATE SCHEMA tokenmill;
CREATE TABLE tokenmill.chunks (
    id bigint NOT NULL,
    document text COLLATE pg_catalog."C",
    "position" integer,
    start integer,
    stop integer,
    text bytea,
    terms text
);
CREATE TABLE tokenmill.documents (
    id text NOT NULL COLLATE pg_catalog."C",
    first_chunk bigint,
    chunks integer,
    characters integer,
    sha256 text,
    updated_unix double precision,
    metadata text,
    text bytea
);
CREATE TABLE tokenmill.format (
    version integer
);
CREATE TABLE tokenmill.keywords (
    chunk bigint NOT NULL,
    keys text[] COLLATE pg_catalog."C"
);
CREATE TABLE tokenmill.labels (
    label text NOT NULL COLLATE pg_catalog."C",
    document text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE tokenmill.list_lengths (
    key text NOT NULL COLLATE pg_catalog."C",
    chunks bigint
);
CREATE TABLE tokenmill.state (
    documents bigint,
    chunks bigint,
    terms bigint,
    next_chunk bigint,
    embedder text,
    probe bytea
);
CREATE TABLE tokenmill.vectors (
    chunk bigint NOT NULL,
    digest text COLLATE pg_catalog."C",
    codes bytea,
    embedding public.halfvec
);
INSERT INTO tokenmill.chunks VALUES (3, '/tmp/handbook/leave.md', 0, 0, 48, '\x537461666620676574207477656e74792d666976652064617973206f662070616964206c65617665206120796561722e', 'staff get twenti five day of paid leav a year');
INSERT INTO tokenmill.chunks VALUES (4, 'hosts', 0, 0, 50, '\x54686520676174657761792069732031302e302e322e312c20616e64206974206973207772697474656e20696e20432b2b2e', 'the gateway is 10 0 2 1 and it is written in c');
INSERT INTO tokenmill.chunks VALUES (5, 'other hosts', 0, 0, 56, '\x546865207072696e7465722069732031302e302e312e322c20616e642069747320647269766572206973207772697474656e20696e20432e', 'the printer is 10 0 1 2 and it driver is written in c');
INSERT INTO tokenmill.chunks VALUES (6, '/tmp/handbook/by-hand', 0, 0, 41, '\x426975726f207720c5816f647a69207a616d796b61207369c499206f207069c48574656a2e20e995bfe59f8ee5be88e995bfe3808200', 'biuro w łodzi zamyka sie o piatej
长 长城 城 城很 很 很长 长
');
INSERT INTO tokenmill.documents VALUES ('/tmp/handbook/leave.md', 3, 1, 49, '0ffd8a3d08c4cc2b03be33dd2b98669fd01225f2217ce43d4ceec5891b098ad6', 1798704203.1779623, '{"filename": "leave.md"}', '\x537461666620676574207477656e74792d666976652064617973206f662070616964206c65617665206120796561722e0a');
INSERT INTO tokenmill.documents VALUES ('hosts', 4, 1, 50, '51652af79e9bc24a5871ed32dd0acc1e9e4c67f8e1caeaecdc7dcc376a6c87ad', 1798704203.3314726, '{"team": "network", "year": 2030}', '\x54686520676174657761792069732031302e302e322e312c20616e64206974206973207772697474656e20696e20432b2b2e');
INSERT INTO tokenmill.documents VALUES ('other hosts', 5, 1, 56, 'ecb56d374f54fb7a4339e95466e1577e952e9b99c2831cd5d716a2554ece3164', 1798704203.504392, '{"team": "network"}', '\x546865207072696e7465722069732031302e302e312e322c20616e642069747320647269766572206973207772697474656e20696e20432e');
INSERT INTO tokenmill.documents VALUES ('/tmp/handbook/by-hand', 6, 1, 41, '7fe25354e52e3338326b81d09c171eb756ba626123815b0dc48b3944631bae03', 1798704203.7727673, '{}', '\x426975726f207720c5816f647a69207a616d796b61207369c499206f207069c48574656a2e20e995bfe59f8ee5be88e995bfe3808200');
INSERT INTO tokenmill.format VALUES (1);
INSERT INTO tokenmill.keywords VALUES (3, '{staff5,get5,twenti5,five5,day5,of5,paid5,leav5,a5,year5}');
INSERT INTO tokenmill.keywords VALUES (4, '{the5,gateway5,is6,105,05,25,15,and5,it5,written5,in5,c5}');
INSERT INTO tokenmill.keywords VALUES (5, '{the5,printer5,is6,105,05,15,25,and5,it5,driver5,written5,in5,c5}');
INSERT INTO tokenmill.keywords VALUES (6, '{biuro5,w5,łodzi5,zamyka5,sie5,o5,piatej5,长6,长城5,城5,城很5,很5,很长5}');
INSERT INTO tokenmill.labels VALUES ('8be7f9c5b5b8a472b0254ddd3a9efa01', '/tmp/handbook/leave.md');
INSERT INTO tokenmill.labels VALUES ('4e9ea83a3aa4e3a9c5d33b2742ce08ae', 'hosts');
INSERT INTO tokenmill.labels VALUES ('55b8fea92ced93b063cdb95e99d08f2b', 'hosts');
INSERT INTO tokenmill.labels VALUES ('4e9ea83a3aa4e3a9c5d33b2742ce08ae', 'other hosts');
INSERT INTO tokenmill.list_lengths VALUES ('a5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('day5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('five5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('get5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('leav5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('of5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('paid5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('staff5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('twenti5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('year5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('gateway5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('05', 2);
INSERT INTO tokenmill.list_lengths VALUES ('105', 2);
INSERT INTO tokenmill.list_lengths VALUES ('15', 2);
INSERT INTO tokenmill.list_lengths VALUES ('25', 2);
INSERT INTO tokenmill.list_lengths VALUES ('and5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('c5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('driver5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('in5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('is6', 2);
INSERT INTO tokenmill.list_lengths VALUES ('it5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('printer5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('the5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('written5', 2);
INSERT INTO tokenmill.list_lengths VALUES ('biuro5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('o5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('piatej5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('sie5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('w5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('zamyka5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('łodzi5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('城5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('城很5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('很5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('很长5', 1);
INSERT INTO tokenmill.list_lengths VALUES ('长6', 1);
INSERT INTO tokenmill.list_lengths VALUES ('长城5', 1);
INSERT INTO tokenmill.state VALUES (4, 4, 51, 7, 'sentence-transformers/all-MiniLM-L6-v2', '\x081111f5fe0ff0f1b6f4f1e8e832c7ebe8e4cbdc1216cfd3da23260610dfa6c7d81e00dd0cdd03002cf8e74deb26fcca051be1e4f4100ffec6e4fa07f7f0dee1091ac625d9ddfcf229d00d110ff3c0dad01d114b40eff24eff120cd70c22e42be51f32ff0f340527f2ddf702f6a8ff2f05e0bb1ff90d2cf61e0e4814e1112500e4d4faff39f5e9f728d4e122e8c7cdd6460cc1f424ca0799d01ed2ef4511edf4053130230a130af4bdd9ec15fc0b12fa1d4e12cccedeffe20222e50900df20e23149f7ed0e0ef9032c30102a17e0122be534b7ff200c00effeb1ea1dfde7d6003fe0e1fef0f237110252cefa1123db05664739c8fae0b32d31225ad4f2fefecc3504d6570e4d032df7b725c9cd46ca37fc58310210fbeb221cfd0a1221e1f5f6020b18bbd4d3c8e5bec7d3df1b18e705d8da0a19ceff7ff32adc3c33ca4bee0005dfea10f9f30b04f70760d4e4f913fc04c008dbf0eeea06f2f20a2421ba1e2e07f4e1fef50b0850e80ae9182709030e06e03207580f141d29dd0d28ed1f023f');
INSERT INTO tokenmill.vectors VALUES (3, 'c86671a3f92bef9ceb33b03a218c1db1', '\x1e223011fa2eccaaf1f44c12e50aedd2ece43db910c6bcf339e4e8fefc27111e05eeeb0eecf3080ddfed2be7d704de08e1723a071649f8e42fbfee07e805c4e2b7beedc4e9c79ab313edfc4e2d2730a60a3e2d26d7cc441e5a144438dccfc59edf5ceb14170815bddfff2bdbd0d3e62ddeea3c25cb23341a6d4dabf39319190012faf8266ebeea47460216d515a42ef1220a1a0b1dc70d1f1fdfc5e2150d441429e4f4e7312b41bff1c836060ef04dee094cfdde19ed232b181224d836462025f7200fdd4715fd4912c7c6f50dd7353d2a1407ca7ffc4004eef217951709480022fdcce7f812ee6eef76cd0eb52ee4f4279ed206293224332a48fee2b7259bbf02fc0caccd0406650eab3ae6f601d8d6f6d007e4cef9c2e400d0d8eb29c8001bf5d4eefc1a02f7ef0fccd1383edccffdc3acfd15efb804e50d3244c21c0f0d0018142ceb178a0f053b3b2bed1cfef136f21fdbe0cd22d3efe00af72c180e000eecf7fbfcd1c2ecf40038de1314e3aa2dfbc02b19002305eb21d4d3f9b6100d13', '[30,34,48,17,-6,46,-52,-86,-15,-12,76,18,-27,10,-19,-46,-20,-28,61,-71,16,-58,-68,-13,57,-28,-24,-2,-4,39,17,30,5,-18,-21,14,-20,-13,8,13,-33,-19,43,-25,-41,4,-34,8,-31,114,58,7,22,73,-8,-28,47,-65,-18,7,-24,5,-60,-30,-73,-66,-19,-60,-23,-57,-102,-77,19,-19,-4,78,45,39,48,-90,10,62,45,38,-41,-52,68,30,90,20,68,56,-36,-49,-59,-98,-33,92,-21,20,23,8,21,-67,-33,-1,43,-37,-48,-45,-26,45,-34,-22,60,37,-53,35,52,26,109,77,-85,-13,-109,25,25,0,18,-6,-8,38,110,-66,-22,71,70,2,22,-43,21,-92,46,-15,34,10,26,11,29,-57,13,31,31,-33,-59,-30,21,13,68,20,41,-28,-12,-25,49,43,65,-65,-15,-56,54,6,14,-16,77,-18,9,76,-3,-34,25,-19,35,43,24,18,36,-40,54,70,32,37,-9,32,15,-35,71,21,-3,73,18,-57,-58,-11,13,-41,53,61,42,20,7,-54,127,-4,64,4,-18,-14,23,-107,23,9,72,0,34,-3,-52,-25,-8,18,-18,110,-17,118,-51,14,-75,46,-28,-12,39,-98,-46,6,41,50,36,51,42,72,-2,-30,-73,37,-101,-65,2,-4,12,-84,-51,4,6,101,14,-85,58,-26,-10,1,-40,-42,-10,-48,7,-28,-50,-7,-62,-28,0,-48,-40,-21,41,-56,0,27,-11,-44,-18,-4,26,2,-9,-17,15,-52,-47,56,62,-36,-49,-3,-61,-84,-3,21,-17,-72,4,-27,13,50,68,-62,28,15,13,0,24,20,44,-21,23,-118,15,5,59,59,43,-19,28,-2,-15,54,-14,31,-37,-32,-51,34,-45,-17,-32,10,-9,44,24,14,0,14,-20,-9,-5,-4,-47,-62,-20,-12,0,56,-34,19,20,-29,-86,45,-5,-64,43,25,0,35,5,-21,33,-44,-45,-7,-74,16,13,19]');
INSERT INTO tokenmill.vectors VALUES (4, '062cccefc1fc32cd0f712b40a6cf96dc', '\xe000d4f2ddf9bf3ce6e42632dfdbd7f8ead43eda28e1cdd423de25f216f7f0ebcb39ddea48c3ead3391a24f714f605e9e7f3091413ec5d001908dd06fa03fd33ccfb01ec18c1adefe4fad00bfef4ffd63148fe09220ef50235dd04e70224ed1926e1e002b3f737350107382510e6f8e6fdf0e2f2f9fa110dd2cdde1aa9e40700d4fcf7104de32217cfd3d6beef5f13c7eb2946f02caf0bf83f22ff061bf630fadcf1171509f90012e0ecfcbd09cfd21b3cdfb459d00c2ad4ef4d10362133e110192ec0ef2c0fd802f42f1a15d3db0c08c71de22d14ddf8f13307db0e213fc800ccead301a71f26090c3d1a4c41d363bccce9ee0cdf1afba6331e1c3ad207ea14e3011b0230dafc0763f7ee0b2403e8fef7bf1dd0202b1f2514581dc9e3f00f282bf8f315f3f826133f0adee93530f6e2330df91219c4f40d06f9ec2eb115e600f0e3ece536142aa9ec0dffc7ccdd0df7d0f0fef9d70100fdcff132d7feddee460e210d77095a210804fe12e93419d737f200cf1ef7fabcd7cd81e41d013b20ef', '[-32,0,-44,-14,-35,-7,-65,60,-26,-28,38,50,-33,-37,-41,-8,-22,-44,62,-38,40,-31,-51,-44,35,-34,37,-14,22,-9,-16,-21,-53,57,-35,-22,72,-61,-22,-45,57,26,36,-9,20,-10,5,-23,-25,-13,9,20,19,-20,93,0,25,8,-35,6,-6,3,-3,51,-52,-5,1,-20,24,-63,-83,-17,-28,-6,-48,11,-2,-12,-1,-42,49,72,-2,9,34,14,-11,2,53,-35,4,-25,2,36,-19,25,38,-31,-32,2,-77,-9,55,53,1,7,56,37,16,-26,-8,-26,-3,-16,-30,-14,-7,-6,17,13,-46,-51,-34,26,-87,-28,7,0,-44,-4,-9,16,77,-29,34,23,-49,-45,-42,-66,-17,95,19,-57,-21,41,70,-16,44,-81,11,-8,63,34,-1,6,27,-10,48,-6,-36,-15,23,21,9,-7,0,18,-32,-20,-4,-67,9,-49,-46,27,60,-33,-76,89,-48,12,42,-44,-17,77,16,54,33,51,-31,16,25,46,-64,-17,44,15,-40,2,-12,47,26,21,-45,-37,12,8,-57,29,-30,45,20,-35,-8,-15,51,7,-37,14,33,63,-56,0,-52,-22,-45,1,-89,31,38,9,12,61,26,76,65,-45,99,-68,-52,-23,-18,12,-33,26,-5,-90,51,30,28,58,-46,7,-22,20,-29,1,27,2,48,-38,-4,7,99,-9,-18,11,36,3,-24,-2,-9,-65,29,-48,32,43,31,37,20,88,29,-55,-29,-16,15,40,43,-8,-13,21,-13,-8,38,19,63,10,-34,-23,53,48,-10,-30,51,13,-7,18,25,-60,-12,13,6,-7,-20,46,-79,21,-26,0,-16,-29,-20,-27,54,20,42,-87,-20,13,-1,-57,-52,-35,13,-9,-48,-16,-2,-7,-41,1,0,-3,-49,-15,50,-41,-2,-35,-18,70,14,33,13,119,9,90,33,8,4,-2,18,-23,52,25,-41,55,-14,0,-49,30,-9,-6,-68,-41,-51,-127,-28,29,1,59,32,-17]');
INSERT INTO tokenmill.vectors VALUES (5, 'ac8e1e3f664ec3611f7baff94f277ffe', '\xed2bb50806e8e0329cc16710faf3c7e408e2310800e102f80ac825fcfaf6d10131252a9856b4fbca1d18170e04f7d223bb02fb07eea36af0fa4cd62fdd07a226e416efb5f0d8f3031fd5f0e7250724ebf1111efc09ecf80c0dfff3f4f401af474e380e0cd7f72c12f0e405f6dcdf4002bbd010c8f31311c79cd3e1d4acee0c00ed0009f81b12fbf5e7caecdbd95802d61724ff2842fb02e82845ed050f020745edce0c07d613090cc6fdfacaf0bfda321a0fe50a04424ea5312f100d42302c1f1b07c6f1f513ef00fbeb2661e6efe626c123b3110405b70b2f1108fb2413e70002f2f4c381ed33e513f91b2821f230dccf32eee5eefa1a1417d7253110f4f9fe132a3c0526ca1cf21e1ed92c1ff61ac1f6fa27ae3210fc1aff3ce01eeb1311fa0216ecfce8e21815451be3fc054910fd4d0a1230f2d4dfbf25e5173fe72fc100e4eb0ec65de82d9efb1f27920abe590822f70111f9eff7f1cf92ee05e3b4f4180059523626272417063dd7f813e80d27d91dd43beb01b4e5c8d7fc39ea394c21', '[-19,43,-75,8,6,-24,-32,50,-100,-63,103,16,-6,-13,-57,-28,8,-30,49,8,0,-31,2,-8,10,-56,37,-4,-6,-10,-47,1,49,37,42,-104,86,-76,-5,-54,29,24,23,14,4,-9,-46,35,-69,2,-5,7,-18,-93,106,-16,-6,76,-42,47,-35,7,-94,38,-28,22,-17,-75,-16,-40,-13,3,31,-43,-16,-25,37,7,36,-21,-15,17,30,-4,9,-20,-8,12,13,-1,-13,-12,-12,1,-81,71,78,56,14,12,-41,-9,44,18,-16,-28,5,-10,-36,-33,64,2,-69,-48,16,-56,-13,19,17,-57,-100,-45,-31,-44,-84,-18,12,0,-19,0,9,-8,27,18,-5,-11,-25,-54,-20,-37,-39,88,2,-42,23,36,-1,40,66,-5,2,-24,40,69,-19,5,15,2,7,69,-19,-50,12,7,-42,19,9,12,-58,-3,-6,-54,-16,-65,-38,50,26,15,-27,10,4,66,78,-91,49,47,16,13,66,48,44,31,27,7,-58,-15,-11,19,-17,0,-5,-21,38,97,-26,-17,-26,38,-63,35,-77,17,4,5,-73,11,47,17,8,-5,36,19,-25,0,2,-14,-12,-61,-127,-19,51,-27,19,-7,27,40,33,-14,48,-36,-49,50,-18,-27,-18,-6,26,20,23,-41,37,49,16,-12,-7,-2,19,42,60,5,38,-54,28,-14,30,30,-39,44,31,-10,26,-63,-10,-6,39,-82,50,16,-4,26,-1,60,-32,30,-21,19,17,-6,2,22,-20,-4,-24,-30,24,21,69,27,-29,-4,5,73,16,-3,77,10,18,48,-14,-44,-33,-65,37,-27,23,63,-25,47,-63,0,-28,-21,14,-58,93,-24,45,-98,-5,31,39,-110,10,-66,89,8,34,-9,1,17,-7,-17,-9,-15,-49,-110,-18,5,-29,-76,-12,24,0,89,82,54,38,39,36,23,6,61,-41,-8,19,-24,13,39,-39,29,-44,59,-21,1,-76,-27,-56,-41,-4,57,-22,57,76,33]');
INSERT INTO tokenmill.vectors VALUES (6, 'e22bd86161efebae86d79f074899177f', '\x175e0718aeee4927e30024f43a0cea0ad0100212eeb85005fc111b0b04e2e14023fe28f6080ce23ce6eeeeff0d1ff108cd1da6c4ff0414d21a44cee21cffc9f21de70918b4f256c0e3df9be8fcda0cf01513faecee2deff3f9ff0510d0f9e10501fa211838044615d3011bee002af2d6d5bef01c1f15f005fd0fd81e02063b00e9c2ab05d80614e9b9d0fadb25fff20e17e21821190bd3f8f5f0ebf9c4083fecced5dbd5f308f2a80fc2f11a201ad0d222db0e0ac535e126031e2924f733ea1e17b8f5fb2f0dfcd22423b300fa0df41cf21d12e83c2626beeb42ef3905f8fe00361af0d1defec503db2001c32928000b2b0b152db204d52cb4f12ed5e729ced6df1c3ce924e9f418e22ef3351a09ddf3bdd8532513c93f04f0e3080b08e7ea3cf835f21629e7ff35132bd2feef7f06032415eff81ec7f0eff7d90e22fd191a00ebe3fcfb0e9f0ce2f316031cd14ff51608282d156ff1d519e33df6f4e6c5351ff10613183412d00d02e13cf81ccfffc71dc1ed1a391e08ec2106e91a3039f5da', '[23,94,7,24,-82,-18,73,39,-29,0,36,-12,58,12,-22,10,-48,16,2,18,-18,-72,80,5,-4,17,27,11,4,-30,-31,64,35,-2,40,-10,8,12,-30,60,-26,-18,-18,-1,13,31,-15,8,-51,29,-90,-60,-1,4,20,-46,26,68,-50,-30,28,-1,-55,-14,29,-25,9,24,-76,-14,86,-64,-29,-33,-101,-24,-4,-38,12,-16,21,19,-6,-20,-18,45,-17,-13,-7,-1,5,16,-48,-7,-31,5,1,-6,33,24,56,4,70,21,-45,1,27,-18,0,42,-14,-42,-43,-66,-16,28,31,21,-16,5,-3,15,-40,30,2,6,59,0,-23,-62,-85,5,-40,6,20,-23,-71,-48,-6,-37,37,-1,-14,14,23,-30,24,33,25,11,-45,-8,-11,-16,-21,-7,-60,8,63,-20,-50,-43,-37,-43,-13,8,-14,-88,15,-62,-15,26,32,26,-48,-46,34,-37,14,10,-59,53,-31,38,3,30,41,36,-9,51,-22,30,23,-72,-11,-5,47,13,-4,-46,36,35,-77,0,-6,13,-12,28,-14,29,18,-24,60,38,38,-66,-21,66,-17,57,5,-8,-2,0,54,26,-16,-47,-34,-2,-59,3,-37,32,1,-61,41,40,0,11,43,11,21,45,-78,4,-43,44,-76,-15,46,-43,-25,41,-50,-42,-33,28,60,-23,36,-23,-12,24,-30,46,-13,53,26,9,-35,-13,-67,-40,83,37,19,-55,63,4,-16,-29,8,11,8,-25,-22,60,-8,53,-14,22,41,-25,-1,53,19,43,-46,-2,-17,127,6,3,36,21,-17,-8,30,-57,-16,-17,-9,-39,14,34,-3,25,26,0,-21,-29,-4,-5,14,-97,12,-30,-13,22,3,28,-47,79,-11,22,8,40,45,21,111,-15,-43,25,-29,61,-10,-12,-26,-59,53,31,-15,6,19,24,52,18,-48,13,2,-31,60,-8,28,-49,-1,-57,29,-63,-19,26,57,30,8,-20,33,6,-23,26,48,57,-11,-38]');
ALTER TABLE ONLY tokenmill.chunks
    ADD CONSTRAINT chunks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY tokenmill.documents
    ADD CONSTRAINT documents_pkey PRIMARY KEY (id);
ALTER TABLE ONLY tokenmill.keywords
    ADD CONSTRAINT keywords_pkey PRIMARY KEY (chunk);
ALTER TABLE ONLY tokenmill.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (label, document);
ALTER TABLE ONLY tokenmill.list_lengths
    ADD CONSTRAINT list_lengths_pkey PRIMARY KEY (key);
ALTER TABLE ONLY tokenmill.vectors
    ADD CONSTRAINT vectors_pkey PRIMARY KEY (chunk);
CREATE INDEX keywords_by_key ON tokenmill.keywords USING gin (keys) WITH (fastupdate=off);
CREATE INDEX vectors_384 ON tokenmill.vectors USING hnsw (((embedding)::public.halfvec(384)) public.halfvec_cosine_ops) WHERE (public.vector_dims(embedding) = 384);
CREATE INDEX vectors_by_digest ON tokenmill.vectors USING btree (digest);
